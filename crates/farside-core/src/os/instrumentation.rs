//! The interface to `libfarside_check.so`, the *recorder*, which a program has if it was built with
//! `oshcc --check` or runs under `farside mpi --check`. `instrumentation/shared/recorder.h` has the
//! other side of these declarations.

use super::weak::weak;
use std::ffi::{c_char, c_int, c_void};

/// What kind of instruction has made a [`PlainRun`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
#[expect(dead_code, reason = "the recorder makes them")]
pub enum RunKind {
    Load,
    Store,
    VolatileLoad,
    VolatileStore,
    /// A load by `memcpy` or the like, which only copies.
    DataLoad,
    /// One whose value may decide a branch.
    TestedLoad,
}

/// The evenly spaced elements that one instruction has accessed since its thread last synchronised.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PlainRun {
    /// The address just before the instruction.
    pub code: usize,
    pub start: usize,
    /// The bytes from the first element to the end of the last.
    pub len: usize,
    /// The distance between two elements, or 0 if there are no gaps. `size` matters only if there are.
    pub stride: u16,
    pub size: u16,
    pub kind: RunKind,
}

impl PlainRun {
    /// The elements of a run that has gaps.
    pub fn elements(self) -> impl DoubleEndedIterator<Item = Self> {
        let starts = (self.start..self.start + self.len).step_by(self.stride.into());
        starts.map(move |start| Self { start, len: self.size.into(), stride: 0, ..self })
    }
}

/// Something that the calling thread does to synchronise. It comes with an address.
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(dead_code, reason = "the recorder makes them")]
pub enum Event {
    /// On an object of this process, such as a mutex.
    Release,
    Acquire,
    /// Through MPI. The address says which kind of routine it is.
    Send,
    Receive,
    AtomicStore,
    AtomicLoad,
    /// A volatile store.
    FlagStore,
    ThreadEnd,
}

/// A test that the recorder has the engine repeat, and its argument.
pub type Condition = unsafe extern "C" fn(*mut c_void) -> c_int;

/// The functions through which the recorder calls a `T`.
#[repr(C)]
pub struct Listener<T: 'static> {
    pub target: &'static T,
    pub take_runs: unsafe extern "C" fn(&'static T, *const PlainRun, usize),
    pub take_event: extern "C" fn(&'static T, Event, usize, usize, usize) -> c_int,
    pub wait: unsafe extern "C" fn(&'static T, *const c_char, Condition, *mut c_void),
}

/// The recorder's functions.
#[repr(C)]
pub struct Recorder {
    attach: unsafe extern "C" fn(*const c_void) -> c_int,
    /// Passes the calling thread's runs to the listeners.
    pub flush: extern "C" fn(),
    /// Between these two, the listeners hear nothing of the calling thread, nor ever of a thread that it starts.
    pub begin_ignoring: extern "C" fn(),
    pub end_ignoring: extern "C" fn(),
    /// Whether the program has started a thread.
    pub has_threads: extern "C" fn() -> c_int,
    /// A number for the present moment.
    pub next_generation: extern "C" fn() -> u32,
    /// Such a moment before the accesses that the calling thread is passing on.
    pub generation_of_runs: extern "C" fn() -> u32,
    /// Whether the byte at an address may have been freed since such a moment.
    pub was_freed: extern "C" fn(usize, u32) -> c_int,
}

weak! {
    static RECORDER: &'static Recorder = "farside_check_recorder_v1";
}

/// The recorder, if the process has one.
#[inline(always)]
pub fn recorder() -> Option<&'static Recorder> {
    RECORDER
}

impl Recorder {
    /// Has the recorder call `listener` from now on. Returns whether the process has instrumented code.
    pub fn attach<T: Sync>(&self, listener: Listener<T>) -> bool {
        // SAFETY: the recorder copies the listener, whose layout is the same for every `T`.
        unsafe { (self.attach)((&raw const listener).cast()) != 0 }
    }
}
