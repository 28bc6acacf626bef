//! Communication that a CUDA stream triggers. It needs the feature `cuda`, and loads the driver at
//! run time.
//!
//! ```no_run
//! use farside::{SignalOp, cuda::Gpu};
//!
//! # farside::run(|job| {
//! let arrived = job.signal()?;
//! let gpu = Gpu::new(job, Some(0), 0, 1 << 20)?;
//! let (outbox, inbox) = (gpu.array::<f64>(100)?, gpu.array::<f64>(100)?);
//! gpu.on_default_stream(|stream| {
//!     // A kernel that fills `outbox.as_ptr()` is launched here.
//!     stream.put_with_signal(&inbox, &outbox, &arrived, SignalOp::Set(1), (job.pe() + 1) % job.pes())?;
//!     stream.wait_for(&arrived, 1)
//!     // And one that reads `inbox.as_ptr()` here.
//! })
//! # }).unwrap();
//! ```

mod memory;

mod stream;

mod gpu;

pub use gpu::Gpu;
pub use memory::{Buffer, DeviceArray};
pub use stream::Stream;
