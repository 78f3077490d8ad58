"""Count the blocks of each namespace and of each tenant, and decide who is within a fair share.

Tenants divide what is not pinned equally, and a tenant's namespaces divide its share likewise. So
a tenant gains nothing by using many names. Accounts decide only what is kept, never who may read
it, so a count that a kill has left off by one does no harm.

Half of the table of accounts is for tenants, which is room for all that can have a share. A block
whose namespace finds no room in the other half is charged to its tenant alone.
"""

from typing import Final

from ngramd.daemon.corpus.store.blocks import NO_VALUE, cell_of, control_of, read, read_key
from ngramd.daemon.corpus.store.layout import BUCKET_BYTES, ORDINAL, TOKEN, CorpusView
from ngramd.shm.namespaces import TENANT_WORD, Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS, MULTIPLIER, add_multiply, scale_hash
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.structs import Struct, struct

# A block's ordinal is how many blocks its namespace had taken before it, or one of these.
UNCHARGED: Final = -2  # There was no room for its tenant's account.
PINNED: Final = -3
_TENANT_ONLY: Final = -4  # Only its tenant is charged. The index of that account is subtracted.
ORDINAL_MASK: Final = (1 << 31) - 1

PINNED_PERCENT_MAX: Final = 50
_SHARED_PERCENT: Final = 75  # The rest is always free to turn over, which bounds the copying.
_SHARE_BLOCKS_MIN: Final = 4  # Smaller shares would fill the ring with names that are long unused.
_PROBES: Final = 64
_CROWD: Final = 8  # A tenant's further namespaces try only even probes, to leave room for others.


@struct
class Account(Struct):
    """An account counts a namespace's or a tenant's blocks. One with none may be taken over."""

    key: int
    blocks: int
    tenant: int  # For a namespace, the address of its tenant's account. For a tenant, 0.
    members: int  # For a tenant, how many of its namespaces have blocks.
    taken: int  # Blocks taken so far.
    evicted: int  # Responses evicted so far.
    last_block: int


@kernel
def short_key(namespace: Namespace) -> int:
    return namespace.words[0] << 32 | namespace.words[1] & LOW_32_BITS


@kernel
def find_account(corpus: CorpusView, namespace: Namespace) -> int:
    """Return the address of the namespace's account, or 0."""
    return _find(corpus, short_key(namespace), False)


@kernel
def charge_block(corpus: CorpusView, namespace: Namespace, block: int, is_pinned: bool) -> int:
    """Charge a new block to its namespace and its tenant, and return the block's ordinal."""
    add(control_of(corpus), "held_blocks", 1)
    if is_pinned:
        add(control_of(corpus), "pinned_blocks", 1)
        return PINNED
    tenant_key = add_multiply(namespace.words[TENANT_WORD], 1, MULTIPLIER)
    tenant_address = _open(corpus, tenant_key, True, 1)
    if tenant_address == 0:
        return UNCHARGED
    tenant = struct_at(Account, tenant_address)
    tenant.last_block = block
    _add_blocks(corpus, tenant, 1)
    address = _open(corpus, short_key(namespace), False, 2 if tenant.members >= _CROWD else 1)
    if address == 0:
        return _TENANT_ONLY - (tenant_address - corpus.accounts) // BUCKET_BYTES
    account = struct_at(Account, address)
    account.tenant, account.last_block = tenant_address, block
    _add_blocks(corpus, account, 1)
    return int(add(account, "taken", 1) & ORDINAL_MASK)


@kernel
def release_block(corpus: CorpusView, block: int, scratch: Namespace) -> None:
    """Mark a block as unused and take it off its accounts. A second call does nothing.

    The caller must hold the ring's lock, or have just taken the block.
    """
    ordinal, address = read(corpus, block, ORDINAL, TOKEN), account_of(corpus, block, scratch)
    if ordinal == NO_VALUE:
        return
    store_release(cell_of(corpus, block, ORDINAL), "bits", 0)
    add(control_of(corpus), "held_blocks", -1)
    if ordinal == PINNED:
        add(control_of(corpus), "pinned_blocks", -1)
    if address:
        account, tenant = struct_at(Account, address), _tenant_of(address)
        if account.tenant:
            _add_blocks(corpus, account, -1)
        _add_blocks(corpus, tenant, -1)


@kernel
def account_of(corpus: CorpusView, block: int, scratch: Namespace) -> int:
    """Return the address of the block's account, or 0. Read the block's key into `scratch`."""
    read_key(corpus, block, scratch)
    ordinal = read(corpus, block, ORDINAL, TOKEN)
    if ordinal <= _TENANT_ONLY:
        return corpus.accounts + (_TENANT_ONLY - ordinal) * BUCKET_BYTES
    address = find_account(corpus, scratch) if ordinal >= 0 else 0
    return address if address and struct_at(Account, address).tenant else 0


@kernel
def note_move(address: int, block: int) -> None:
    struct_at(Account, address).last_block = _tenant_of(address).last_block = block


@kernel
def share_blocks(block_count: int, pinned_blocks: int, tenants: int) -> int:
    """Return how many blocks each tenant's share has. Python may call this too."""
    share = (block_count - pinned_blocks) * _SHARED_PERCENT // 100 // max(tenants, 1)
    return share if share >= _SHARE_BLOCKS_MIN else 0


@kernel
def is_within_share(corpus: CorpusView, address: int) -> bool:
    control, account = control_of(corpus), struct_at(Account, address)
    if address == 0:
        return False
    tenant = _tenant_of(address)
    share = share_blocks(corpus.block_count, control.pinned_blocks, control.tenants)
    own_share = share // max(tenant.members, 1)
    is_within_own = own_share >= _SHARE_BLOCKS_MIN and account.blocks <= own_share
    return bool(tenant.blocks <= share or is_within_own)


@kernel
def audit_account(corpus: CorpusView, number: int) -> None:
    """Zero one account's count if a kill has left it with a count but no block in the ring."""
    account = struct_at(Account, corpus.accounts + number % corpus.account_count * BUCKET_BYTES)
    blocks = load_acquire(account, "blocks")
    if blocks and load_acquire(account, "last_block") < corpus.oldest_block:
        _add_blocks(corpus, account, -blocks)


@kernel
def _add_blocks(corpus: CorpusView, account: Account, count: int) -> None:
    before = add(account, "blocks", count)
    change = int(before == 0) - int(before + count == 0)
    if change and account.tenant:
        add(struct_at(Account, account.tenant), "members", change)
    elif change:
        add(control_of(corpus), "tenants", change)


@kernel
def _tenant_of(address: int) -> Account:
    """Return the account of a namespace's tenant. A tenant's is its own."""
    tenant: Account = struct_at(Account, struct_at(Account, address).tenant or address)
    return tenant


@kernel
def _probe_address(corpus: CorpusView, key: int, is_tenant: bool, probe: int) -> int:
    """Return the address that a probe tries. Even and odd probes never try the same one."""
    hashed = add_multiply(key, probe >> 1, MULTIPLIER)
    hashed = add_multiply(hashed ^ hashed >> 32, 0, MULTIPLIER)
    group = scale_hash(hashed, corpus.account_count >> 2)
    return corpus.accounts + (4 * group + 2 * is_tenant + (probe & 1)) * BUCKET_BYTES


@kernel
def _find(corpus: CorpusView, key: int, is_tenant: bool) -> int:
    for probe in range(_PROBES):
        address = _probe_address(corpus, key, is_tenant, probe)
        found = load_acquire(struct_at(Account, address), "key")
        if found == key:
            return address
        if found == 0 and probe % 2 == 0:  # It was never used, so `_open` went no further.
            break
    return 0


@kernel
def _open(corpus: CorpusView, key: int, is_tenant: bool, stride: int) -> int:
    """Return the address of the key's account, which it claims if need be, or 0 for no room."""
    found = _find(corpus, key, is_tenant)
    if found:
        return found
    for probe in range(0, _PROBES, stride):
        address = _probe_address(corpus, key, is_tenant, probe)
        account = struct_at(Account, address)
        former = load_acquire(account, "key")
        if former != key and account.blocks == 0 and replace(account, "key", former, key):
            account.tenant = account.members = account.evicted = 0
        if load_acquire(account, "key") == key:
            return address
    return 0
