//! The one protocol between PEs that cannot map each other's memory, written above the back-end trait.
//!
//! Small operations become *records*, which are batched into active messages. The target performs each
//! stream's records in order, on the rows of its region table. Other puts and gets go beside them as RMA.
//!
//! | File | Job |
//! |---|---|
//! | `wire` | The format of batches and records |
//! | `stream`, `operations`, `transfer`, `outbound` | The origin's side: turning a context's operations into records and RMA |
//! | `relay` | Batching small updates by destination node |
//! | `completion` | Waiting for a stream's operations |
//! | `inbound` | The target's side: ordering batches, and performing their records |
//! | `connection`, `rma_queue`, `worker` | The state of one stream to one PE, and of one worker |
//! | `registrations`, `keys`, `deregistration`, `revocation`, `bounce` | Registered memory |
//! | `network`, `setup`, `pool`, `thread` | A PE's workers, who gets which stream, and who polls |
//! | `matching` | The messages of collectives |
//! | `messages` | The messages of the checker, and of surveys |
//! | `peers`, `termination`, `last_messages` | Failed peers, peers that exit without finalizing, and this PE's exit |
//! | `request_slot`, `refusals` | Records to a PE of the same node, and operations that a target turned down |

mod bounce;
mod completion;
mod connection;
mod deregistration;
mod dispatch;
mod inbound;
mod keys;
mod last_messages;
mod matching;
mod messages;
mod network;
mod operations;
mod outbound;
mod peers;
mod pool;
mod refusals;
mod registrations;
mod relay;
mod request_slot;
mod revocation;
mod rma_queue;
mod setup;
pub mod stream;
mod termination;
mod thread;
mod transfer;
mod wire;
mod worker;

pub use completion::Pending;
pub use matching::Mismatch;
pub use network::Network;
pub use outbound::{NetworkStream, RemoteRegion};
pub use peers::JobPhase;
pub use request_slot::RequestSlot;
pub use setup::Connectivity;
pub use wire::Envelope;
