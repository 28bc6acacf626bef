//! Reaching the PEs of other nodes. `docs/architecture.md` tells how the parts fit.

mod endpoint;
mod inbound;
mod matching;
mod network;
mod outbound;
mod peers;
pub mod stream;
mod termination;
mod thread;
mod wire;
mod worker;

pub use inbound::{Service, Topic};
pub use matching::Trouble;
pub use network::Network;
pub use outbound::{Line, Streams};
pub use peers::Stage;
pub use thread::{linger, start};
pub use wire::Envelope;
