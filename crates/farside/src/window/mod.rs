//! Windows: memory that a team's members expose to each other, with MPI's epochs.
//!
//! Unlike an [`Array`](crate::Array), a window belongs to any team, has its own length on each
//! member, and may hold a `Vec`. Its accumulates are atomic for every type and length.
//!
//! ```
//! use farside::window::Operator;
//!
//! # farside::run(|job| {
//! let totals = job.world().window::<f64>(if job.pe() == 0 { 2 } else { 0 })?;
//! let epoch = totals.lock_shared(0)?;
//! totals.accumulate(0, 0, &[1.0, 0.5], Operator::Sum)?;
//! epoch.end()?;
//! totals.barrier()?;
//! if job.pe() == 0 {
//!     let mut both = [0.0; 2];
//!     totals.read_own(0, &mut both)?;
//!     assert_eq!(both[0], job.pes() as f64);
//! }
//! totals.free()?;
//! # farside::Result::<()>::Ok(()) }).unwrap();
//! ```
//!
//! A transfer never needs the target to call the library. A transfer that fails has written
//! nothing. Its error is [`OutOfRange`](crate::ErrorKind::OutOfRange) if the target lacks the
//! elements, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if no epoch is open or there is
//! no such rank.

mod operator;

mod handle;

mod create;

mod epoch;

mod transfer;

mod grant;

pub use epoch::Epoch;
pub use grant::{Grant, MemoryHandle};
pub use handle::{Progress, Window};
pub use operator::{Element, Operator};
