/* This models the handshake of shm/wire/doorbell.py, with one worker and two clients that may die.
 *
 * Stores go through store buffers, so a load can pass an earlier store unless a fence stands
 * between. The worker's sleep has no timeout here, so a lost wake-up is a deadlock. */

#define CLIENTS 2
#define STEPS 2

byte nap, wakeups, tail[CLIENTS];     /* The doorbell and write positions, as others see them. */
byte own_sleep, own_tail[CLIENTS];      /* The same words, as their writers see them. */
byte head[CLIENTS];                     /* The worker's read positions. */
bool in_futex;
bool may_wake_spuriously = true;

active proctype memory() {
end:
    do
    :: d_step { nap != own_sleep -> nap = own_sleep }
    :: d_step { tail[0] != own_tail[0] -> tail[0] = own_tail[0] }
    :: d_step { tail[1] != own_tail[1] -> tail[1] = own_tail[1] }
    od
}

active proctype worker() {
    byte ticket;
    bool news;
    do
    :: head[0] = tail[0];
       head[1] = tail[1];
       ticket = wakeups;                             /* announce_sleep */
       own_sleep = (own_sleep + 2) | 1;
#ifndef NO_SLEEPER_FENCE
       nap == own_sleep;
#endif
       news = tail[0] != head[0];
       news = news || tail[1] != head[1];
#ifdef NO_TICKET
       in_futex = !news;
#else
       in_futex = !news && wakeups == ticket;        /* The kernel compares atomically. */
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
    :: own_tail[me] == STEPS -> break
    :: else ->
       own_tail[me]++;                               /* publish */
       MAY_DIE;
#ifndef NO_WAKER_FENCE
       tail[me] == own_tail[me];                     /* wake */
#endif
       seen = nap;
       if
       :: (seen & 1) && seen != sleep_woken -> wakeups++; MAY_DIE; in_futex = false
       :: else
       fi;
       sleep_woken = seen;
       head[me] == own_tail[me]                      /* Blocks for ever if the wake-up was lost. */
    od;
dead:
    skip
}
