//! The one protocol between PEs that cannot map each other's memory, written above the back-end trait.
//!
//! Small operations become *records*, which are batched into active messages. The target performs each
//! stream's records in order, on the rows of its region table. Large puts and gets go beside them as RMA.
//!
//! | File | Job |
//! |---|---|
//! | `wire` | The format of batches and records |
//! | `stream`, `outbound` | The origin's side: turning a context's operations into records and RMA |
//! | `inbound` | The target's side: ordering batches, and performing their records |
//! | `connection`, `worker`, `keys` | The state of one stream to one PE, of one worker, and of registered memory |
//! | `network`, `pool`, `thread` | A PE's workers, who gets which stream, and who polls |
//! | `matching` | The messages of collectives |
//! | `peers`, `termination` | Failed peers, and peers that exit without finalizing |
//! | `request_slot`, `refusals` | Records to a PE of the same node, and operations that a target turned down |

mod connection;
mod inbound;
mod keys;
mod matching;
mod network;
mod outbound;
mod peers;
mod pool;
mod refusals;
mod request_slot;
pub mod stream;
mod termination;
mod thread;
mod wire;
mod worker;

pub use matching::Mismatch;
pub use network::{Connectivity, Network};
pub use outbound::{NetworkStream, RemoteRegion};
pub use peers::JobPhase;
pub use request_slot::RequestSlot;
pub use wire::Envelope;
