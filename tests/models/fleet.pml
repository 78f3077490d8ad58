/* This models a forget in a fleet of two. See daemon/fleet/replication.py, outbox.py and catalog.py.
 *
 * Host 0 has an old response of a tenant, and forgets the tenant at any moment. Host 1 has an old
 * one too, and another tenant's. The log may be flushed or trimmed, and a host may be away for any
 * time. Once all is at rest, we check that no host and no log holds a forgotten response, and that
 * both hosts hold all that the log does. A set of responses is a bit mask. */

#define FORGOTTEN 3                     /* The forgotten tenant's two responses. */
#define OTHER 4
#define FAULTS 2

byte epoch = 1, logged;                 /* The log. */
bool has_forget;
byte faults;

typedef Host {
    byte held, shared;
    bool in_ledger, is_purged, is_locked;
};
Host hosts[2];

#define ME hosts[me]
#define ALLOWED(set) (ME.in_ledger -> (set) & ~FORGOTTEN : (set))

proctype replicator(byte me) {
    byte known_epoch, seen, sending, page;
    bool has_offered;                   /* The log of `known_epoch` has had our forget. */
end:
    do
    :: atomic { known_epoch != epoch -> known_epoch = epoch; seen = 0;
#ifndef NO_OFFERING_AGAIN
                has_offered = false
#endif
       }
    :: atomic { has_forget && !ME.in_ledger && !ME.is_locked -> ME.in_ledger = true }
    :: atomic { ME.in_ledger && !has_offered -> has_forget = true; has_offered = true }
#ifndef NO_CATALOG
    :: atomic { ME.in_ledger && (logged & seen & FORGOTTEN) -> logged = logged & ~(seen & FORGOTTEN) }
#endif
    :: atomic { ALLOWED(ME.held & ~ME.shared) -> sending = ALLOWED(ME.held & ~ME.shared) };
       atomic { logged = logged | sending; seen = seen & ~sending; ME.shared = ME.shared | sending }
    :: atomic { logged & ~seen -> page = logged & ~seen; seen = seen | page };
#ifndef NO_LOCK
       ME.is_locked = true;
#endif
#ifndef NO_LEDGER
       atomic { logged = logged & ~(page & ~ALLOWED(page)); page = ALLOWED(page) };
#endif
       atomic { ME.shared = ME.shared | page & ~ME.held; ME.held = ME.held | page };
       atomic { ME.is_locked = false; page = 0; sending = 0 }
    od
}

proctype supervisor(byte me) {
    atomic { ME.in_ledger -> ME.held = ME.held & ~FORGOTTEN; ME.is_purged = true }
}

proctype server() {
end:
    do
    :: atomic { faults < FAULTS -> faults++; epoch++; logged = 0; has_forget = false }
    :: atomic { faults < FAULTS -> faults++; logged = 0;
#ifdef NO_KEEPING_OF_FORGETS
                has_forget = false
#endif
       }
    :: break
    od
}

init {
    atomic {
        hosts[0].held = 1; hosts[1].held = 2 | OTHER;
        run replicator(0); run replicator(1); run supervisor(0); run supervisor(1); run server()
    };
    atomic { !hosts[0].is_locked -> hosts[0].in_ledger = true };
    timeout;
    assert(!((hosts[0].held | hosts[1].held | logged) & FORGOTTEN));
    assert(hosts[0].is_purged && hosts[1].is_purged && (hosts[1].held & OTHER));
    assert(!(logged & ~hosts[0].held) && !(logged & ~hosts[1].held))
}
