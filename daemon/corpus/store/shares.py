"""Count the blocks of each namespace and of each tenant, and say who is within a fair share.

Tenants divide what is not pinned equally, and a tenant's namespaces divide its share likewise. So
a tenant gains nothing by using many names. Accounts decide only what is kept, never who may read
it, so a count that a kill has put out by one does no harm.

Half of the table of accounts is for tenants, which is room for all that can have a share. A block
whose namespace finds no room in the other half is charged to its tenant alone.
"""

from typing import Final

from ngramd.daemon.corpus.store.blocks import NO_VALUE, cell_of, header_of, read, read_key
from ngramd.daemon.corpus.store.layout import BUCKET_BYTES, ORDINAL, TOKEN, CorpusView
from ngramd.shm.namespaces import TENANT_WORD, Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS, MULTIPLIER, add_multiply, scale_hash
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.structs import Struct, struct

# A block's ordinal is how many its namespace had taken before it, or one of these.
UNCHARGED: Final = -2  # There was no room for its tenant's account.
PINNED: Final = -3
_TENANT_ONLY: Final = -4  # And below: this, less the number of its tenant's account.
ORDINAL_MASK: Final = (1 << 31) - 1

PINNED_PERCENT_MAX: Final = 50
_SHARED_PERCENT: Final = 75  # The rest is always free to turn over, which bounds the copying.
_SHARE_BLOCKS_MIN: Final = 4  # Smaller shares would fill the ring with names that are long unused.
_PROBES: Final = 64
_CROWD: Final = 8  # A tenant's further namespaces get only every other place, to leave others room.


@struct
class Account(Struct):
    """Of a namespace or of a tenant. One with no blocks may be taken over."""

    key: int
    blocks: int
    tenant: int  # The address of a namespace's tenant's account, or 0.
    members: int  # A tenant's namespaces that have blocks.
    taken: int  # Blocks, ever.
    evicted: int  # Responses.
    last_block: int


@kernel
def short_key(namespace: Namespace) -> int:
    return namespace.words[0] << 32 | namespace.words[1] & LOW_32_BITS


@kernel
def find_account(corpus: CorpusView, namespace: Namespace) -> int:
    """Its address, or 0."""
    return _find(corpus, short_key(namespace), False)


@kernel
def charge_block(corpus: CorpusView, namespace: Namespace, block: int, is_pinned: bool) -> int:
    """Return the block's ordinal."""
    add(header_of(corpus), "held_blocks", 1)
    if is_pinned:
        add(header_of(corpus), "pinned_blocks", 1)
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
def give_up_block(corpus: CorpusView, block: int, scratch: Namespace) -> None:
    """Only the sweeper may, or who has just taken the block. A second time does nothing."""
    ordinal, address = read(corpus, block, ORDINAL, TOKEN), account_of(corpus, block, scratch)
    if ordinal == NO_VALUE:
        return
    store_release(cell_of(corpus, block, ORDINAL), "bits", 0)
    add(header_of(corpus), "held_blocks", -1)
    if ordinal == PINNED:
        add(header_of(corpus), "pinned_blocks", -1)
    if address:
        account, tenant = struct_at(Account, address), _tenant_of(address)
        if account.tenant:
            _add_blocks(corpus, account, -1)
        _add_blocks(corpus, tenant, -1)


@kernel
def account_of(corpus: CorpusView, block: int, scratch: Namespace) -> int:
    """The address of the account that a block is charged to, or 0. `scratch` gets its key."""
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
    """Each tenant's. Python may call this too."""
    share = (block_count - pinned_blocks) * _SHARED_PERCENT // 100 // max(tenants, 1)
    return share if share >= _SHARE_BLOCKS_MIN else 0


@kernel
def is_within_share(corpus: CorpusView, address: int) -> bool:
    header, account = header_of(corpus), struct_at(Account, address)
    if address == 0:
        return False
    tenant = _tenant_of(address)
    share = share_blocks(corpus.block_count, header.pinned_blocks, header.tenants)
    own_share = share // max(tenant.members, 1)
    is_modest = own_share >= _SHARE_BLOCKS_MIN and account.blocks <= own_share
    return bool(tenant.blocks <= share or is_modest)


@kernel
def audit_account(corpus: CorpusView, turn: int) -> None:
    """Close an account that a kill has left open with no block in the ring."""
    account = struct_at(Account, corpus.accounts + turn % corpus.account_count * BUCKET_BYTES)
    blocks = load_acquire(account, "blocks")
    if blocks and load_acquire(account, "last_block") < corpus.block_floor:
        _add_blocks(corpus, account, -blocks)


@kernel
def _add_blocks(corpus: CorpusView, account: Account, count: int) -> None:
    before = add(account, "blocks", count)
    change = int(before == 0) - int(before + count == 0)
    if change and account.tenant:
        add(struct_at(Account, account.tenant), "members", change)
    elif change:
        add(header_of(corpus), "tenants", change)


@kernel
def _tenant_of(address: int) -> Account:
    """Return the account of a namespace's tenant. A tenant's is its own."""
    tenant: Account = struct_at(Account, struct_at(Account, address).tenant or address)
    return tenant


@kernel
def _place(corpus: CorpusView, key: int, is_tenant: bool, probe: int) -> int:
    """Return the address that a probe tries. Even and odd probes never try the same one."""
    hashed = add_multiply(key, probe >> 1, MULTIPLIER)
    group = scale_hash(
        add_multiply(hashed ^ hashed >> 32, 0, MULTIPLIER), corpus.account_count >> 2
    )
    return corpus.accounts + (4 * group + 2 * is_tenant + (probe & 1)) * BUCKET_BYTES


@kernel
def _find(corpus: CorpusView, key: int, is_tenant: bool) -> int:
    for probe in range(_PROBES):
        address = _place(corpus, key, is_tenant, probe)
        found = load_acquire(struct_at(Account, address), "key")
        if found == key:
            return address
        if found == 0 and probe % 2 == 0:  # It was never used, so `_open` went no further.
            break
    return 0


@kernel
def _open(corpus: CorpusView, key: int, is_tenant: bool, stride: int) -> int:
    found = _find(corpus, key, is_tenant)
    if found:
        return found
    for probe in range(0, _PROBES, stride):
        address = _place(corpus, key, is_tenant, probe)
        account = struct_at(Account, address)
        former = load_acquire(account, "key")
        if former != key and account.blocks == 0 and replace(account, "key", former, key):
            account.tenant = account.members = account.evicted = 0
        if load_acquire(account, "key") == key:
            return address
    return 0
