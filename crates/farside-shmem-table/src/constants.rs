//! The integer constants. Programs have their values compiled in, so none may change except the
//! standard's version number.

/// The longs in a `pSync` array. It leaves room for any later algorithm and job size.
const SYNC_SIZE: i64 = 64;

/// The name after `SHMEM_`, the C type, the value, and whether a deprecated `_SHMEM_` name exists.
pub const CONSTANTS: &[(&str, &str, i64, bool)] = &[
    ("MAJOR_VERSION", "int", 1, true),
    ("MINOR_VERSION", "int", 6, true),
    ("MAX_NAME_LEN", "int", 256, true),
    ("THREAD_SINGLE", "int", 0, false),
    ("THREAD_FUNNELED", "int", 1, false),
    ("THREAD_SERIALIZED", "int", 2, false),
    ("THREAD_MULTIPLE", "int", 3, false),
    ("CMP_EQ", "int", 1, true),
    ("CMP_NE", "int", 2, true),
    ("CMP_GT", "int", 3, true),
    ("CMP_GE", "int", 4, true),
    ("CMP_LT", "int", 5, true),
    ("CMP_LE", "int", 6, true),
    ("SIGNAL_SET", "int", 0, false),
    ("SIGNAL_ADD", "int", 1, false),
    ("CTX_SERIALIZED", "long", 1, false),
    ("CTX_PRIVATE", "long", 2, false),
    ("CTX_NOSTORE", "long", 4, false),
    ("CTX_SESSION_BATCH", "long", 1, false),
    ("CTX_SESSION_TOTAL_OPS", "long", 1, false),
    ("TEAM_NUM_CONTEXTS", "long", 1, false),
    ("MALLOC_ATOMICS_REMOTE", "long", 1, false),
    ("MALLOC_SIGNAL_REMOTE", "long", 2, false),
    ("SYNC_VALUE", "int", 0, true),
    ("SYNC_SIZE", "int", SYNC_SIZE, false),
    ("BARRIER_SYNC_SIZE", "int", SYNC_SIZE, true),
    ("BCAST_SYNC_SIZE", "int", SYNC_SIZE, true),
    ("COLLECT_SYNC_SIZE", "int", SYNC_SIZE, true),
    ("REDUCE_SYNC_SIZE", "int", SYNC_SIZE, true),
    ("ALLTOALL_SYNC_SIZE", "int", SYNC_SIZE, false),
    ("ALLTOALLS_SYNC_SIZE", "int", SYNC_SIZE, false),
    ("REDUCE_MIN_WRKDATA_SIZE", "int", 16, true),
    ("CTX_INVALID", "shmem_ctx_t", 0, false),
    ("CTX_DEFAULT", "shmem_ctx_t", 1, false),
    ("TEAM_INVALID", "shmem_team_t", 0, false),
    ("TEAM_WORLD", "shmem_team_t", 1, false),
    ("TEAM_SHARED", "shmem_team_t", 2, false),
    ("REQ_INVALID", "shmem_req_h", 0, false),
];

/// Like [`CONSTANTS`], for names that start with `SHMEMX_`.
pub const EXTENSIONS: &[(&str, &str, i64, bool)] = &[
    ("PLAN_INVALID", "shmemx_plan_t", 0, false),
    ("MAILBOX_INVALID", "shmemx_mailbox_t", 0, false),
    ("CUDA_NO_DEVICE", "int", -1, false),
    ("PENDING", "int", 1, false),
    ("ERR_NO_REQUEST", "int", -1, false),
    ("ERR_CANCELLED", "int", -2, false),
    ("ERR_FAILED", "int", -3, false),
];

pub const VENDOR: &str = concat!("Farside ", env!("CARGO_PKG_VERSION"));
