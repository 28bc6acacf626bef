//! Arrays that are spread over the PEs, and indexed globally.

use crate::array::Array;
use crate::element::RemoteCell;
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use bytemuck::{Pod, Zeroable};
use std::fmt;

/// Which PE has which elements of a [`DistributedArray`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Distribution {
    /// Each PE has `len.div_ceil(pes)` consecutive elements, as long as there are any left.
    Block,
    /// PE `i % pes` has element `i`.
    Cyclic,
}

/// Where the elements are.
#[derive(Clone, Copy)]
struct Layout {
    distribution: Distribution,
    len: usize,
    pes: usize,
    /// The most elements of one PE.
    part: usize,
}

impl Layout {
    #[inline]
    #[track_caller]
    fn locate(self, index: usize) -> (usize, usize) {
        assert!(index < self.len, "index {index} is out of range for {} elements", self.len);
        match self.distribution {
            Distribution::Block => (index / self.part, index % self.part),
            Distribution::Cyclic => (index % self.pes, index / self.pes),
        }
    }
}

/// A value on its way to or from the element that an index names.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Indexed<V>(usize, V);

// SAFETY: both fields are plain data, and packing leaves no padding.
unsafe impl<V: Pod> Zeroable for Indexed<V> {}
// SAFETY: as above.
unsafe impl<V: Pod> Pod for Indexed<V> {}

/// An array whose elements are spread over all PEs. It comes from [`Job::distributed_array`].
///
/// [`at`](Self::at) reaches one element, with no help from its PE. [`gather`](Self::gather), [`scatter`](Self::scatter) and
/// [`update`](Self::update) are collective, and move many elements in batches, through [mailboxes](crate::Mailbox). Each such
/// call sets up its own, so give it thousands of indices or more.
///
/// ```
/// # use farside::Distribution;
/// # farside::run(|job| {
/// let mut degrees = job.distributed_array::<u32>(1000, Distribution::Cyclic)?;
/// degrees.update([(7, 1), (999, 2), (7, 1)], |degree, more| *degree += more)?;
/// assert_eq!(degrees.gather([7, 8])?, [2 * job.pes() as u32, 0]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
pub struct DistributedArray<'j, T> {
    job: &'j Job,
    parts: Array<'j, T>,
    layout: Layout,
}

impl Job {
    /// Allocates an array of `len` elements in all, which are zeros.
    #[track_caller]
    pub fn distributed_array<T: Pod>(
        &self,
        len: usize,
        distribution: Distribution,
    ) -> Result<DistributedArray<'_, T>> {
        let differ = |a: [usize; 3], b: [usize; 3]| [a[0], a[1], a[2] | usize::from(a != b)];
        if self.world().reduce_value([len, distribution as usize, 0], differ)?[2] != 0 {
            let problem = "the PEs ask for different lengths or distributions";
            return Err(Error::new(ErrorKind::OutOfStep, "Job::distributed_array", problem));
        }
        let layout = Layout { distribution, len, pes: self.pes(), part: len.div_ceil(self.pes()) };
        Ok(DistributedArray { job: self, parts: self.array(layout.part)?, layout })
    }
}

impl<T: Pod> DistributedArray<'_, T> {
    /// The number of elements on all PEs together.
    pub fn len(&self) -> usize {
        self.layout.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The PE that has an element, and the element's place among those of that PE.
    ///
    /// # Panics
    /// If the index is out of range, as do the other methods that take one.
    #[inline]
    #[track_caller]
    pub fn locate(&self, index: usize) -> (usize, usize) {
        self.layout.locate(index)
    }

    /// The indices of this PE's elements, in the order in which [`local`](Self::local) has them.
    pub fn own_indices(&self) -> impl ExactSizeIterator<Item = usize> + use<T> {
        let (Layout { distribution, len, pes, part }, me) = (self.layout, self.job.pe());
        match distribution {
            Distribution::Block => (me * part..len.min((me + 1) * part)).step_by(1),
            Distribution::Cyclic => (me..len).step_by(pes),
        }
    }

    /// One element, for puts, gets and atomics.
    #[inline]
    #[track_caller]
    pub fn at(&self, index: usize) -> RemoteCell<'_, T> {
        let (pe, place) = self.locate(index);
        self.parts.on(pe).at(place)
    }

    /// Runs a [local phase](Job::local) on this PE's elements. Collective.
    ///
    /// # Errors
    /// If a PE is in another collective call.
    #[track_caller]
    pub fn local<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let len = self.own_indices().len();
        self.job.local(&mut self.parts, |part| work(&mut part[..len]))
    }

    /// Returns the elements at this PE's `indices`. Collective. It starts with a barrier.
    ///
    /// # Errors
    /// If a PE is in another collective call, or there is no memory.
    #[track_caller]
    pub fn gather(&self, indices: impl IntoIterator<Item = usize>) -> Result<Vec<T>> {
        let (indices, own, me) = (Vec::from_iter(indices), self.parts.own(), self.job.pe());
        let mut values = vec![T::zeroed(); indices.len()];
        self.job.barrier()?;
        self.job.world().mailboxes(|scope| {
            let replies = scope.open(|replies: &[Indexed<T>], _| {
                replies.iter().for_each(|&Indexed(position, value)| values[position] = value)
            })?;
            let requests = scope.open(move |requests: &[[usize; 3]], _| {
                for &[pe, position, place] in requests {
                    replies.send(pe, Indexed(position, own.at(place).get()));
                }
            })?;
            for (position, &index) in indices.iter().enumerate() {
                let (pe, place) = self.locate(index);
                requests.send(pe, [me, position, place]);
            }
            Ok(())
        })?;
        Ok(values)
    }

    /// Stores each of this PE's `values` at its index. Collective. If several go to one index, one of them stays.
    ///
    /// # Errors
    /// As for [`gather`](Self::gather).
    #[track_caller]
    pub fn scatter(&mut self, values: impl IntoIterator<Item = (usize, T)>) -> Result<()> {
        self.update(values, |element, value| *element = value)
    }

    /// Sends each of this PE's `values` to the PE that has its index, whose own `apply` then combines it with that element.
    /// Collective. The values arrive in no set order.
    ///
    /// # Errors
    /// As for [`gather`](Self::gather).
    #[track_caller]
    pub fn update<V: Pod>(
        &mut self,
        values: impl IntoIterator<Item = (usize, V)>,
        mut apply: impl FnMut(&mut T, V),
    ) -> Result<()> {
        let (job, layout) = (self.job, self.layout);
        self.local(|part| {
            job.world().mailboxes(|scope| {
                let updates = scope.open(|updates: &[Indexed<V>], _| {
                    updates.iter().for_each(|&Indexed(place, value)| apply(&mut part[place], value))
                })?;
                for (index, value) in values {
                    let (pe, place) = layout.locate(index);
                    updates.send(pe, Indexed(place, value));
                }
                Ok(())
            })
        })?
    }
}

impl<T> fmt::Debug for DistributedArray<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { distribution, len, .. } = &self.layout;
        f.debug_struct("DistributedArray")
            .field("len", len)
            .field("distribution", distribution)
            .finish()
    }
}
