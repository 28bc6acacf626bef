//! The job: who this PE is, and what all PEs do together.

use crate::array::{Array, Cell};
use crate::channel::{self, Receiver, Sender};
use crate::context::Context;
use crate::error::Result;
use crate::inspect;
use crate::lock::Lock;
use crate::signal::Signal;
use crate::slice::Slice;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::{Engine, Member, Purpose, process};
use std::fmt;

/// This PE's handle to the job. [`run`](crate::run()) passes it to the program.
///
/// A `Job` stays on one thread, so that its collective calls have a definite order. Arrays, cells,
/// signals, locks and the default context can be shared with other threads.
///
/// Every method that allocates is collective and acts as a barrier. It can fail with
/// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) or [`OutOfStep`](crate::ErrorKind::OutOfStep).
pub struct Job {
    engine: &'static Engine,
    world: Team<'static>,
    node: Team<'static>,
    context: Context<'static>,
}

impl Job {
    pub(crate) fn new(engine: &'static Engine) -> Self {
        let [world, node] =
            [&engine.world, &engine.shared].map(|team| Team::predefined(engine, team));
        Self {
            engine,
            world,
            node,
            context: Context::new(engine, engine.world.pe_set(), engine.world.route().0.cloned()),
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn engine(&self) -> &'static Engine {
        self.engine
    }

    /// This PE's number.
    #[inline]
    pub fn pe(&self) -> usize {
        self.engine.me().0
    }

    /// The number of PEs.
    #[inline]
    pub fn pes(&self) -> usize {
        self.engine.world.pe_set().size()
    }

    /// The team of all PEs, in which a rank is a PE's number.
    #[inline]
    pub fn world(&self) -> &Team<'_> {
        &self.world
    }

    /// The team of the PEs that share memory with this one.
    pub fn node(&self) -> &Team<'_> {
        &self.node
    }

    /// The default context, which methods such as [`Array::on`] use.
    #[inline]
    pub fn context(&self) -> &Context<'_> {
        &self.context
    }

    /// The default context's [`fence`](Context::fence).
    #[inline]
    #[track_caller]
    pub fn fence(&self) {
        self.context.fence();
    }

    /// The default context's [`quiet`](Context::quiet).
    #[inline]
    #[track_caller]
    pub fn quiet(&self) {
        self.context.quiet();
    }

    /// The world's [`barrier`](Team::barrier).
    ///
    /// # Errors
    /// If a PE is in another collective call.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.world.barrier()
    }

    /// Allocates an array of `len` elements, all zeros.
    #[track_caller]
    pub fn array<T: Pod>(&self, len: usize) -> Result<Array<'_, T>> {
        let _call = inspect::enter_on::<T>("Job::array");
        Array::new("Job::array", self.engine, Purpose::Array(size_of::<T>()), len)
    }

    /// Allocates a cell. Each PE gives the `value` of its own copy.
    #[track_caller]
    pub fn cell<T: Pod>(&self, value: T) -> Result<Cell<'_, T>> {
        let _call = inspect::enter_on::<T>("Job::cell");
        Cell::new(self.engine, value)
    }

    /// Allocates a signal.
    #[track_caller]
    pub fn signal(&self) -> Result<Signal<'_>> {
        let _call = inspect::enter("Job::signal");
        Ok(Signal::many("Job::signal", self.engine, 1)?.remove(0))
    }

    /// Allocates `count` signals.
    #[track_caller]
    pub fn signals(&self, count: usize) -> Result<Vec<Signal<'_>>> {
        let _call = inspect::enter("Job::signals");
        Signal::many("Job::signals", self.engine, count)
    }

    /// Allocates a lock.
    #[track_caller]
    pub fn new_lock(&self) -> Result<Lock<'_>> {
        let _call = inspect::enter("Job::new_lock");
        Lock::new(self.engine)
    }

    /// Allocates a channel from this PE to the PE `to`. A PE that sends nothing passes `None`.
    ///
    /// Returns a sender if `to` names a PE, and a receiver if some PE named this one. Messages hold
    /// up to `len` elements and arrive in order. At most `capacity` messages can be waiting to be
    /// received.
    ///
    /// A message is copied once or written in place, and the receiver reads it without a copy.
    ///
    /// ```
    /// # farside::run(|job| {
    /// let (sender, receiver) = job.channel::<f64>(3, 2, Some((job.pe() + 1) % job.pes()))?;
    /// let (mut sender, mut receiver) = sender.zip(receiver).expect("a ring has no ends");
    /// sender.send(&[1.0, 2.0, 3.0])?;
    /// assert_eq!(receiver.recv()?.iter().sum::<f64>(), 6.0);
    /// # farside::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Also fails if several PEs name the same receiver.
    ///
    /// # Panics
    /// If `capacity` is 0, or there is no such PE.
    #[track_caller]
    #[expect(clippy::type_complexity, reason = "an alias would be one more public name")]
    pub fn channel<T: Pod>(
        &self,
        len: usize,
        capacity: usize,
        to: Option<usize>,
    ) -> Result<(Option<Sender<'_, T>>, Option<Receiver<'_, T>>)> {
        let _call = inspect::enter_on::<T>("Job::channel");
        channel::open(self.engine, len, capacity, to)
    }

    /// Frees an array now. Collective.
    ///
    /// # Errors
    /// If the PEs do not all free the same array. This PE's array is then dropped.
    #[track_caller]
    pub fn free<T: Pod>(&self, array: Array<'_, T>) -> Result<()> {
        let _call = inspect::enter_on::<T>("Job::free");
        array.free()
    }

    /// Runs a local phase, in which each PE has its own copy of `array` as a Rust slice.
    /// Collective.
    ///
    /// The phase starts with a quiet of every context and a barrier, and ends with a sync.
    /// Other arrays stay usable in it, and phases nest.
    ///
    /// ```
    /// # farside::run(|job| {
    /// let mut keys = job.array::<u32>(4)?;
    /// keys.on((job.pe() + 1) % job.pes()).put(0, &[3, 1, 4, 1]);
    /// job.local(&mut keys, |keys| keys.sort())?;
    /// assert_eq!(keys.on(0).to_vec(), [1, 1, 3, 4]);
    /// # farside::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the PEs do not all start a phase of the same array. If they do not all end the phase
    /// together, the job ends, because a peer may still hold its slice.
    #[track_caller]
    pub fn local<T: Pod, R>(
        &self,
        array: &mut Array<'_, T>,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        array.local_phase(work)
    }

    /// Views symmetric memory that C code in this process owns.
    ///
    /// # Errors
    /// If the `len` elements at `start` are misaligned, or not writable symmetric memory.
    ///
    /// # Safety
    /// While the slice exists, that memory stays allocated, and no PE has a Rust reference to it.
    pub unsafe fn slice_from_raw_parts<T: Pod>(
        &self,
        start: *mut T,
        len: usize,
    ) -> Result<Slice<'_, T>> {
        // SAFETY: the caller's promise.
        unsafe { Slice::at(self.engine, start.addr(), len) }
    }

    /// Ends every PE now, and makes the job exit with `status`.
    pub fn exit(&self, status: i32) -> ! {
        process::end_others(status);
        std::process::exit(status)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("pe", &self.pe()).field("pes", &self.pes()).finish()
    }
}
