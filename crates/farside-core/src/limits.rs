//! The fixed limits. `docs/configuration.md` states them for users.

/// PEs on one node.
pub const MAX_PES: usize = 4096;

/// PEs in a job.
pub const MAX_JOB: usize = 1 << 20;

/// Teams that one PE belongs to at once, the two predefined ones included.
pub const MAX_TEAMS: usize = 1024;

/// Contexts that one PE holds at once, the default one included.
pub const MAX_CONTEXTS: usize = 16384;

/// Plans that one PE holds at once in C.
pub const MAX_PLANS: usize = 1 << 16;

/// Requests that one PE holds at once in C.
pub const MAX_REQUESTS: usize = 1 << 18;

/// Mailboxes that one PE holds at once in C.
pub const MAX_MAILBOXES: usize = 256;

/// Bytes in an item of a mailbox.
pub const MAX_MAILBOX_ITEM: usize = 64 << 10;

/// Private contexts that have a worker of their own. Past this many, they share those workers.
pub const MAX_PRIVATE_WORKERS: usize = 64;

/// Streams of the shared worker. Past this many, shared contexts, plans and windows share streams.
pub const MAX_STREAMS: usize = 64;
