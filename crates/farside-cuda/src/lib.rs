//! Communication that a GPU triggers or initiates. It is internal, and promises no stability.
//!
//! The GPU does whatever it can address. For the rest it writes a word of pinned memory, and the agent does
//! the work. The agent issues nothing in the program's CUDA context: CUDA cannot see that a stream is waiting
//! for a word, so such a copy could queue behind the wait that it is to end. Modules are listed from the bottom up.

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
