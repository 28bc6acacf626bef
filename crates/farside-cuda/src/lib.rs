//! Communication that a GPU triggers or initiates. It is internal, and promises no stability.
//!
//! The GPU itself accesses any memory that it can address. For other memory, the GPU writes a word
//! of pinned memory, and the agent does the work as its proxy.
//!
//! The agent issues nothing in the program's CUDA context. CUDA cannot see that a CUDA stream is
//! waiting for a word, so it could queue the agent's copy behind the very wait that the copy is
//! meant to end.
//!
//! Modules are listed from the bottom up.

mod driver;

mod location;

mod staging;

mod ring;

mod steps;

mod stream_queue;

mod device;

mod gpu;

mod stream;

mod collective;

pub use collective::Collective;
pub use device::{DeviceHandle, Trigger};
pub use driver::{RawStream, describe};
pub use gpu::{ALIGN, Gpu};
pub use stream::CudaStream;
