/* This models the handshake of shm/wire/doorbell.py, with one worker and two clients that may die.
 *
 * Stores go through store buffers, so a load can pass an earlier store unless a fence stands
 * between. The worker's sleep has no timeout here, so a lost wake-up is a deadlock. */

#define CLIENTS 2
#define STEPS 2

byte sleeps, wakeups, published[CLIENTS];     /* The doorbell and write positions, as others see them. */
byte own_sleep, own_published[CLIENTS];      /* The same words, as their writers see them. */
byte consumed[CLIENTS];                     /* The worker's read positions. */
bool in_futex;
bool may_wake_spuriously = true;

active proctype memory() {
end:
    do
    :: d_step { sleeps != own_sleep -> sleeps = own_sleep }
    :: d_step { published[0] != own_published[0] -> published[0] = own_published[0] }
    :: d_step { published[1] != own_published[1] -> published[1] = own_published[1] }
    od
}

active proctype worker() {
    byte wakeups_seen;
    bool news;
    do
    :: consumed[0] = published[0];
       consumed[1] = published[1];
       wakeups_seen = wakeups;                             /* announce_sleep */
       own_sleep = (own_sleep + 2) | 1;
#ifndef NO_SLEEPER_FENCE
       sleeps == own_sleep;
#endif
       news = published[0] != consumed[0];
       news = news || published[1] != consumed[1];
#ifdef NO_WAKEUP_COUNT
       in_futex = !news;
#else
       in_futex = !news && wakeups == wakeups_seen;        /* The kernel compares atomically. */
#endif
end:   if
       :: !in_futex
       :: d_step { in_futex && may_wake_spuriously -> may_wake_spuriously = false; in_futex = false }
       fi;
       own_sleep = own_sleep & 254                       /* end_sleep */
    od
}

#define MAY_DIE if :: skip :: goto dead fi

active [CLIENTS] proctype client() {
    byte me = _pid - 2;
    byte seen, sleep_woken;
    do
    :: own_published[me] == STEPS -> break
    :: else ->
       own_published[me]++;                               /* publish */
       MAY_DIE;
#ifndef NO_WAKER_FENCE
       published[me] == own_published[me];                     /* wake */
#endif
       seen = sleeps;
       if
       :: (seen & 1) && seen != sleep_woken -> wakeups++; MAY_DIE; in_futex = false
       :: else
       fi;
       sleep_woken = seen;
       consumed[me] == own_published[me]                      /* Blocks for ever if the wake-up was lost. */
    od;
dead:
    skip
}
