//! The OpenSHMEM library for C. The exports are generated from `farside-shmem-table`, and each is
//! one call to a generic function here.
//!
//! # Safety
//! Every unsafe function here has one contract, called "the C contract" below: local pointers are
//! valid for what the standard says the routine reads or writes, and nothing is destroyed or
//! finalized while another thread uses it. Symmetric addresses, PEs and handles are checked.
//!
//! No panic reaches C: an `extern "C"` function aborts instead of unwinding.

#![expect(clippy::too_many_arguments, reason = "the standard fixes the signatures")]

mod active_set;
mod atomic;
mod call;
mod collective;
mod completion;
mod context;
mod deferred;
mod gpu;
mod handle;
mod heap;
mod inspect;
mod lock;
mod long_double;
mod mailbox;
mod nonblocking;
mod operator;
mod plan;
mod query;
mod region;
mod request;
mod rma;
mod session;
mod setup;
mod signal;
mod state;
mod team;
mod watch;

#[expect(dead_code, reason = "some constants matter only to the header")]
mod constants {
    use crate::handle::{ContextHandle, MailboxHandle, PlanHandle, RequestHandle, TeamHandle};
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

#[expect(non_snake_case, unused_unsafe, clippy::unused_unit, reason = "it is generated")]
#[allow(clippy::undocumented_unsafe_blocks, reason = "each passes the C contract on")]
mod exports {
    use crate::call::Call;
    use crate::constants::CTX_DEFAULT;
    use crate::handle::{ContextHandle, MailboxHandle, PlanHandle, RequestHandle, TeamHandle};
    use crate::long_double::{LongDouble, export_from_c, jump};
    use crate::operator::Complex;
    use crate::*;
    use farside_core::api::{Bfloat16, Half, UniqueId, stack};
    use farside_cuda::{DeviceHandle, RawStream, Trigger};
    use std::ffi::c_char;
    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
