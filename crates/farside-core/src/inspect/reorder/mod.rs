//! The weakest network that the standard allows, laid over any other stream.
//!
//! An operation is held back for a time that the dice choose. It arrives when that is over, or sooner
//! if something that must follow it arrives first: a write from after a fence, or its own signal.

mod backlog;
mod delays;
mod stream;

pub use stream::Reorder;
