//! Reaching the PEs of other nodes. `docs/architecture.md` tells how the parts fit.

mod inbound;
mod link;
mod mailbox;
mod network;
mod peers;
mod state;
mod stream;
mod termination;
mod thread;
mod wire;

pub use inbound::{Service, Topic};
pub use mailbox::Trouble;
pub use network::Network;
pub use peers::Stage;
pub use stream::{Line, Streams};
pub use thread::{linger, start};
pub use wire::Envelope;
