//! Communication that a GPU triggers or initiates. It is internal, and promises no stability.
//!
//! The GPU itself accesses any memory that it can address. For other memory, the GPU writes a word
//! of pinned memory, and the agent does the work as its proxy.
//!
//! Invariant: no thread that a CUDA stream or a kernel may be waiting for calls CUDA. A call such as `cudaFree` holds a lock of the driver until
//! the streams are empty, and CUDA may queue a copy behind the very wait that the copy is meant to end. So the agent and the network's thread ask
//! the GPU for their copies through a word of memory: see `staging`.
//!
//! Modules are listed from the bottom up.

mod driver;

mod pinning;

mod wait_kernel;

mod staging;

mod region;

mod location;

mod transfer;

mod ring;

mod steps;

mod stream_queue;

mod graph;

mod device;

mod gpu;

mod stream;

mod collective;

pub use collective::Collective;
pub use device::{DeviceHandle, Trigger};
pub use driver::{RawStream, describe};
pub use gpu::{ALIGN, Gpu};
pub use stream::CudaStream;
