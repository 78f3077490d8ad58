/* This models opening, closing and reclaiming one lane, as in shm/client/lanes.py,
 * shm/client/exchange.py, daemon/worker/serving.py and shm/segment/client_slots.py.
 *
 * Two clients take one client slot in turn. They and the worker may die at any point. Checked: a
 * worker only ever extends a whole history of the client that is asking; a client only takes
 * replies to its own asks; a live client is always answered; and nothing of a client that has
 * gone is left in the worker. Each statement is one access to the segment. */

#define RECORDS 3
#define RING 2
#define FAULTS 2

short client_epoch, worker_epoch;
byte client_tail, worker_tail;          /* Each side's published write position. */
byte asks[RING], replies[RING];         /* Each names the client and an index in its history. */
bool locked, has_pid;
byte held;                              /* How many records the worker holds. */
byte faults, clients_gone;

#define ABS(x) (((x) < 0 -> -(x) : (x)))
#define FAULT(label) if :: skip :: atomic { faults < FAULTS -> faults++ }; goto label fi

inline vacate() {
#ifndef NO_VACATE
    client_epoch = -ABS(client_epoch);
#endif
    has_pid = false
}

active [2] proctype client() {
    short epoch, answer;
    byte written, read, tail;
    byte me = 10 * (_pid + 1);
    atomic { !locked -> locked = true };
    has_pid = true;
reset:
    epoch = (epoch > ABS(client_epoch) -> epoch : ABS(client_epoch)) + 1;
    written = 0; read = 0;
#ifndef NO_CLEARING
    client_tail = 0;
#endif
    FAULT(dead);
    client_epoch = epoch;
    FAULT(dead);
    if
    :: ABS(worker_epoch) == epoch
    :: atomic { faults < FAULTS -> faults++ }; goto reset        /* The lane seems stuck. */
    fi;
    do
    :: read == RECORDS -> break
    :: else ->
       answer = worker_epoch;
       tail = worker_tail;
       if
       :: answer != epoch || tail < read -> goto reset
       :: else
       fi;
       if
       :: read < tail -> assert(replies[read % RING] == me + read); read++
       :: read == tail && written < RECORDS && written < read + RING ->
          asks[written % RING] = me + written; written++;
          FAULT(dead);
          client_tail = written;
          FAULT(dead)
       :: else -> worker_epoch != epoch || worker_tail != read
       fi
    od;
    vacate();
dead:
    atomic { locked = false; clients_gone++ }        /* The kernel frees the lock. */
}

active proctype supervisor() {
end:
    do
    :: atomic { has_pid && !locked -> locked = true }; vacate(); locked = false
    od
}

active proctype worker() {
    short epoch, answer;
    byte read, tail, owner;
    bool is_open;
boot:
    atomic { held = 0; read = 0; epoch = 0; is_open = false };
#ifndef NO_DISOWN
    answer = client_epoch;
    if
    :: ABS(worker_epoch) == answer -> epoch = answer; answer = -epoch; goto start_over
    :: else
    fi;
#endif
end_serve:
    if
    :: client_epoch != epoch || (is_open && client_tail != read)
    :: atomic { faults < FAULTS -> faults++ }; goto boot
    :: atomic { faults < FAULTS && held > 0 -> faults++ }; answer = -epoch; goto start_over
    fi;                                              /* The last is the idle timeout. */
    answer = client_epoch;
    if
    :: answer == epoch
    :: answer != epoch ->
       if
       :: answer == -epoch && is_open && client_tail > read    /* It left its last records. */
       :: else -> epoch = answer; goto start_over
       fi
    fi;
    tail = client_tail;
    if
    :: tail < read -> answer = -epoch; goto start_over
    :: tail == read
    :: tail > read ->
       owner = (read == 0 -> asks[0] / 10 * 10 : owner);
       assert(asks[read % RING] == owner + held);
       replies[read % RING] = owner + held; held++; read++;
       FAULT(boot);
       worker_tail = read
    fi;
    goto end_serve;
start_over:
    atomic { held = 0; read = 0; is_open = answer > 0 };
    worker_tail = 0;
    FAULT(boot);
    worker_epoch = answer;
    goto end_serve
}

active proctype at_rest() {
    timeout -> assert(clients_gone == 2 && held == 0)
}
