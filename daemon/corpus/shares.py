"""Count the blocks of each namespace and of each tenant, and say who is within a fair share.

Tenants divide what is not pinned equally, and a tenant's namespaces divide its share likewise. So
a tenant gains nothing by using many names. Accounts decide only what is kept, never who may read
it, so a count that a kill has put out by one does no harm.
"""

from typing import Final

from ngramd.daemon.corpus.blocks import NO_VALUE, cell_of, header_of, read, read_key
from ngramd.daemon.corpus.layout import BUCKET_BYTES, ORDINAL, TOKEN, CorpusView
from ngramd.shm.namespaces import TENANT_WORD, Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS, MULTIPLIER, add_multiply, scale_hash
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.structs import Struct, struct

# A block's ordinal is how many its namespace had taken before it, or one of these.
UNCHARGED: Final = -2  # There was no room for its account.
PINNED: Final = -3
ORDINAL_MASK: Final = (1 << 31) - 1

PINNED_PERCENT_MAX: Final = 50
_SHARED_PERCENT: Final = 75  # The rest is always free to turn over, which bounds the copying.
_SHARE_BLOCKS_MIN: Final = 4  # Smaller shares would fill the ring with names that are long unused.
_PROBES: Final = 16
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
    return _find(corpus, short_key(namespace))


@kernel
def charge_block(corpus: CorpusView, namespace: Namespace, block: int, is_pinned: bool) -> int:
    """Return the block's ordinal."""
    add(header_of(corpus), "held_blocks", 1)
    if is_pinned:
        add(header_of(corpus), "pinned_blocks", 1)
        return PINNED
    tenant_address = _open(corpus, add_multiply(namespace.words[TENANT_WORD], 1, MULTIPLIER), 1)
    if tenant_address == 0:
        return UNCHARGED
    tenant = struct_at(Account, tenant_address)
    tenant.last_block = block
    _add_blocks(corpus, tenant, 1)  # Now, or the namespace might take over this very account.
    address = _open(corpus, short_key(namespace), 2 if tenant.members >= _CROWD else 1)
    if address == 0:
        _add_blocks(corpus, tenant, -1)
        return UNCHARGED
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
        account = struct_at(Account, address)
        _add_blocks(corpus, account, -1)
        _add_blocks(corpus, struct_at(Account, account.tenant), -1)


@kernel
def account_of(corpus: CorpusView, block: int, scratch: Namespace) -> int:
    """The address of the account that a block is charged to, or 0. `scratch` gets its key."""
    read_key(corpus, block, scratch)
    address = find_account(corpus, scratch) if read(corpus, block, ORDINAL, TOKEN) >= 0 else 0
    return address if address and struct_at(Account, address).tenant else 0


@kernel
def note_move(address: int, block: int) -> None:
    account = struct_at(Account, address)
    account.last_block = struct_at(Account, account.tenant).last_block = block


@kernel
def share_blocks(block_count: int, pinned_blocks: int, tenants: int) -> int:
    """Each tenant's. Python may call this too."""
    share = (block_count - pinned_blocks) * _SHARED_PERCENT // 100 // max(tenants, 1)
    return share if share >= _SHARE_BLOCKS_MIN else 0


@kernel
def is_within_share(corpus: CorpusView, address: int) -> bool:
    header, account = header_of(corpus), struct_at(Account, address)
    if address == 0 or account.tenant == 0:
        return False
    tenant = struct_at(Account, account.tenant)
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
def _first_place(corpus: CorpusView, key: int) -> int:
    return corpus.accounts + (scale_hash(key, corpus.account_count - _PROBES) & ~1) * BUCKET_BYTES


@kernel
def _find(corpus: CorpusView, key: int) -> int:
    first = _first_place(corpus, key)
    for address in range(first, first + _PROBES * BUCKET_BYTES, BUCKET_BYTES):
        if load_acquire(struct_at(Account, address), "key") == key:
            return address
    return 0


@kernel
def _open(corpus: CorpusView, key: int, stride: int) -> int:
    first, found = _first_place(corpus, key), _find(corpus, key)
    if found:
        return found
    for address in range(first, first + _PROBES * BUCKET_BYTES, stride * BUCKET_BYTES):
        account = struct_at(Account, address)
        former = load_acquire(account, "key")
        if former != key and account.blocks == 0 and replace(account, "key", former, key):
            account.tenant = account.members = account.evicted = 0
        if load_acquire(account, "key") == key:
            return address
    return 0
