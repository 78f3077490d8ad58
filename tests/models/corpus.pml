/* The corpus's ring, with a base that is kept: daemon/corpus/store/blocks.py and eviction.py.
 *
 * Two tenants write, and may sleep through a lap between any two statements. The sweeper copies the
 * base's block to the write position and drops the others, and may die at any point. Spin checks
 * that a reader with a base gets only its own tokens or the base's, wherever it reads, and that the
 * base is there exactly once in the end, unless a writer that slept through a lap wrote over it.
 * A block is one key cell and one token cell. A token's value is its namespace. */

#define RING 4
#define BASE 1
#define OURS 2
#define THEIRS 3

typedef Cell { byte stamp, value };
Cell keys[RING], tokens[RING];
byte swept = RING, taken = RING, moving_from, moving_to;
byte deaths, writers_done;
bool is_loaded, was_overwritten;

#define DEATH if :: skip :: atomic { deaths == 0 -> deaths++ }; goto end_boot fi
#define IS_BASE(block) (keys[block % RING].stamp == block && keys[block % RING].value == BASE)
#ifdef NO_STAMP
#define IS_FOR(cell, block) true
#else
#define IS_FOR(cell, block) (cell.stamp == block)
#endif

inline write(cell, block, what) {
    d_step {
        was_overwritten = was_overwritten || cell.stamp > block;
        cell.stamp = block; cell.value = what
    }
}

proctype writer(byte namespace; byte blocks) {
    byte block;
    do
    :: blocks == 0 -> break
    :: atomic { blocks > 0 && taken - swept < RING - 2 -> block = taken; taken++; blocks-- };
       write(keys[block % RING], block, namespace);
       write(tokens[block % RING], block, namespace)
    od;
    writers_done++
}

active proctype sweeper() {
    byte block;
end_boot:
    is_loaded && taken - swept >= RING - 2 && writers_done < 2 || moving_from == swept;
    block = swept;
    if
    :: IS_BASE(block) ->
#ifdef NO_SECOND_TRY
       moving_from = 0;
#endif
       if
       :: moving_from != block -> atomic { moving_to = taken; taken++ }; DEATH; moving_from = block
       :: else
       fi;
#ifdef NO_COPY_FIRST
       swept = block + 1;
#endif
       DEATH;
       write(keys[moving_to % RING], moving_to, BASE);
       DEATH;
       write(tokens[moving_to % RING], moving_to, BASE);
       DEATH
    :: else -> moving_from = 0
    fi;
    swept = block + 1;
    goto end_boot
}

active proctype reader() {
    byte block, found;
    atomic { is_loaded -> select(block : RING .. 2 * RING) };
#ifndef NO_KEY
    atomic {
        if
        :: IS_FOR(keys[block % RING], block) && keys[block % RING].value != THEIRS
        :: else -> goto end
        fi
    };
#endif
    atomic { found = (IS_FOR(tokens[block % RING], block) -> tokens[block % RING].value : 0) };
    assert(found != THEIRS);
end:
}

init {
    byte block, copies;
    atomic {
        write(keys[0], RING, BASE); write(tokens[0], RING, BASE); taken++; is_loaded = true;
        run writer(OURS, 1); run writer(THEIRS, 3)
    };
    timeout;
    d_step {
        for (block : swept .. taken - 1) {
            copies = copies + (IS_BASE(block) && tokens[block % RING].stamp == block)
        };
        assert(writers_done == 2 && (copies == 1 || was_overwritten))
    }
}
