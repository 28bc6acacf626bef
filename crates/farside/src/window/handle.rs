//! A window, and the memory that it holds.
//!
//! Invariant: memory that peers may access is released only after the barrier that frees the
//! window.

use crate::block::element_size;
use crate::error::{InRoutine, Result};
use crate::inspect;
use bytemuck::Pod;
use farside_core::api::{Bytes, Error as Cause, Fault, PoolOffset, Write, window};
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

/// One member's handle to a window of `T`s. It comes from [`Team::window`](crate::Team::window) or
/// a related method.
///
/// Only one thread at a time can use a `Window`. Give each other thread a
/// [duplicate](Self::duplicate).
///
/// Dropping a window does not wait for other ranks. They may still use its memory, so that memory
/// stays allocated until the process ends. Call [`free`](Self::free) to release it.
pub struct Window<'j, T> {
    pub(super) core: Arc<window::Window>,
    /// The vector that the window was made from, or an empty one.
    elements: ManuallyDrop<Vec<T>>,
    /// The blocks that have been attached.
    blocks: RefCell<Vec<PoolOffset>>,
    job: PhantomData<&'j ()>,
}

/// Who carries out the transfers to a rank. In neither case does the target's program have to call
/// the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Progress {
    /// This process's CPU does, so transfers complete even if the target process is stopped.
    Hardware,
    /// A thread in the target's process does.
    Agent,
}

/// The byte displacement of element `index`. On overflow it saturates, to a displacement that is
/// outside every window.
#[inline(always)]
pub(super) fn displacement<T>(index: usize) -> isize {
    index.saturating_mul(element_size::<T>()).min(isize::MAX as usize) as isize
}

/// The elements of a vector, for peers to write.
///
/// # Safety
/// The vector is neither used nor dropped while peers can access it.
pub(super) unsafe fn exposed<T: Pod>(elements: &mut Vec<T>) -> Bytes<'static, Write> {
    // SAFETY: the caller's promise. Moving a vector does not move its elements.
    unsafe { Bytes::new(elements.as_mut_ptr().cast(), elements.len() * element_size::<T>()) }
}

impl<T: Pod> Window<'_, T> {
    pub(super) fn new(core: Arc<window::Window>, elements: ManuallyDrop<Vec<T>>) -> Self {
        Self { core, elements, blocks: RefCell::default(), job: PhantomData }
    }

    /// This PE's rank, as in the team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.core.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.core.size()
    }

    /// The number of elements that `rank` exposes. In a dynamic window that is 0.
    ///
    /// # Errors
    /// If there is no such rank.
    pub fn len_of(&self, rank: usize) -> Result<usize> {
        Ok(self.core.len_and_unit(rank).in_routine("Window::len_of")?.0 / element_size::<T>())
    }

    /// Makes a window on the same memory, with its own locks and its own context, so its flushes do
    /// not wait for other windows' transfers. Does not wait for other ranks.
    ///
    /// This window's epochs also cover the duplicate. Make collective calls on this window, not on
    /// the duplicate.
    ///
    /// # Errors
    /// If the transport cannot create another context. No current transport has such a limit.
    pub fn duplicate(&self) -> Result<Window<'_, T>> {
        let core = self.core.duplicate().in_routine("Window::duplicate")?;
        Ok(Window::new(core, ManuallyDrop::default()))
    }

    /// Adds `len` zeroed elements to this rank's part of a dynamic window, and returns the index of
    /// the first. Does not wait for other ranks.
    ///
    /// The elements stay until the window is freed. To expose memory temporarily, use
    /// [`grant`](Self::grant).
    ///
    /// # Errors
    /// If there is no memory, or the window is not dynamic or is a duplicate.
    pub fn attach(&self, len: usize) -> Result<usize> {
        let pool = &self.core.registry().pool;
        let size = element_size::<T>();
        let attach = || {
            if self.core.is_derived() {
                return Err(Fault::Flavour.of("attach to the window that this one was made from"));
            }
            let (offset, block) = pool.allocate(len.saturating_add(1).saturating_mul(size), 64)?;
            let address = block.start().addr();
            let elements = block.part(address.next_multiple_of(size) - address, len * size);
            elements.zero();
            self.core.attach(elements).inspect_err(|_| _ = pool.free(offset))?;
            self.blocks.borrow_mut().push(offset);
            Ok(address.div_ceil(size))
        };
        attach().in_routine("Window::attach")
    }

    /// The bytes of `rank` from `index` to the end of their region. The result is empty if loads
    /// and stores cannot reach them.
    fn mapped(&self, rank: usize, index: usize) -> Result<Bytes<'static, Write>, Cause> {
        let start = displacement::<T>(index) as usize;
        if self.core.is_dynamic() {
            return self.core.shared_at(rank, start);
        }
        let (bytes, len) = (self.core.shared(rank)?, self.core.len_and_unit(rank)?.0);
        if start > len {
            let len = len / size_of::<T>();
            return Err(Fault::Range
                .of(format_args!("rank {rank} has {len} elements, so none is number {index}")));
        }
        Ok(if bytes.is_empty() { bytes } else { bytes.part(start, len - start) })
    }

    /// A pointer to the elements of `rank` starting at `index`, if this process can load and store
    /// them. In a dynamic window they extend to the end of the attached region. Peers may be
    /// writing them concurrently.
    ///
    /// # Errors
    /// If `rank` has no such element.
    pub fn shared(&self, rank: usize, index: usize) -> Result<Option<NonNull<[T]>>> {
        let bytes = self.mapped(rank, index).in_routine("Window::shared")?;
        let start = NonNull::new(bytes.start().cast()).filter(|_| !bytes.is_empty());
        Ok(start.map(|start| NonNull::slice_from_raw_parts(start, bytes.len() / size_of::<T>())))
    }

    /// Runs `work` on this rank's `len` elements from `index` on.
    fn with_own(
        &self,
        routine: &str,
        (index, len): (usize, usize),
        work: impl FnOnce(Bytes<Write>),
    ) -> Result<()> {
        let _pin = self.core.pin().in_routine(routine)?;
        let bytes = self.mapped(self.rank(), index).in_routine(routine)?;
        let room = bytes.len() / size_of::<T>();
        if len > room {
            let problem =
                format_args!("this rank has {room} elements from index {index} on, not {len}");
            return Err(Fault::Range.of(problem)).in_routine(routine);
        }
        work(bytes.part(0, len * size_of::<T>()));
        Ok(())
    }

    /// Reads this rank's elements starting at `index`, with plain loads. Needs no epoch.
    ///
    /// # Errors
    /// If this rank has too few elements.
    pub fn read_own(&self, index: usize, dest: &mut [T]) -> Result<()> {
        self.with_own("Window::read_own", (index, dest.len()), |own| {
            Bytes::of_mut(dest).copy_from(own)
        })
    }

    /// Writes this rank's elements starting at `index`, with plain stores. Needs no epoch.
    ///
    /// # Errors
    /// If this rank has too few elements.
    pub fn write_own(&self, index: usize, source: &[T]) -> Result<()> {
        self.with_own("Window::write_own", (index, source.len()), |own| {
            own.copy_from(Bytes::of(source))
        })
    }

    /// Who carries out the transfers to `rank`, of any kind and in any epoch.
    ///
    /// # Errors
    /// If there is no such rank.
    pub fn progress(&self, rank: usize) -> Result<Progress> {
        let reaches = self.core.is_accessed_directly(rank).in_routine("Window::progress")?;
        Ok(if reaches { Progress::Hardware } else { Progress::Agent })
    }

    /// Completes this rank's transfers, waits for every rank, and frees the window. Collective,
    /// unless the window is a duplicate or a view. Returns the vector that the window was made
    /// from, or else an empty vector.
    ///
    /// # Errors
    /// If an epoch is still open because its guard was leaked. The window is then dropped.
    #[track_caller]
    pub fn free(self) -> Result<Vec<T>> {
        let _call = inspect::enter("Window::free");
        self.core.close().in_routine("Window::free")?;
        self.core.dispose();
        for block in self.blocks.take() {
            _ = self.core.registry().pool.free(block);
        }
        Ok(ManuallyDrop::into_inner(self.elements))
    }
}

impl<T> fmt::Debug for Window<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("rank", &self.core.rank())
            .field("size", &self.core.size())
            .finish()
    }
}
