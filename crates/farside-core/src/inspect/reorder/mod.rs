//! `--reorder`: a stream layer that behaves like the weakest network that the standard allows.
//!
//! Each operation is delayed for a time that the delay generator chooses. It is delivered when that
//! time is over, or sooner if an operation that must follow it is delivered: a write issued after a
//! fence, or its own signal.

mod backlog;
mod delays;
mod stream;

pub use stream::Reorder;
