//! The layout of a strided transfer.

use crate::bounds::check_range;
use farside_core::api::Blocks;

/// The layout of a strided transfer: equally long blocks, evenly spaced on this PE and on the
/// target. All lengths and distances count elements, not bytes.
///
/// ```
/// # use farside::Strides;
/// # farside::run(|job| {
/// let matrix = job.array::<u8>(3 * 4)?;
/// // Three elements, four apart on the target: the second column.
/// matrix.own().put_strided(1, &[7, 8, 9], Strides::new(3).remote(4));
/// job.quiet();
/// assert_eq!(matrix.own().to_vec(), [0, 7, 0, 0, 0, 8, 0, 0, 0, 9, 0, 0]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Strides {
    count: usize,
    block: usize,
    local: Option<usize>,
    remote: Option<usize>,
}

impl Strides {
    /// `count` blocks of one element, with no gaps on either side.
    #[inline]
    pub const fn new(count: usize) -> Self {
        Self { count, block: 1, local: None, remote: None }
    }

    /// Sets the number of elements in a block.
    #[inline]
    pub const fn block(self, block: usize) -> Self {
        Self { block, ..self }
    }

    /// Sets the distance between the starts of two blocks on this PE.
    #[inline]
    pub const fn local(self, stride: usize) -> Self {
        Self { local: Some(stride), ..self }
    }

    /// Sets the distance between the starts of two blocks on the target.
    #[inline]
    pub const fn remote(self, stride: usize) -> Self {
        Self { remote: Some(stride), ..self }
    }

    /// The layouts for elements of type `T`: first on this PE, then on the target. Panics if the
    /// local blocks do not fit in `len` elements.
    #[inline]
    #[track_caller]
    pub(crate) fn blocks<T>(self, len: usize) -> [Blocks; 2] {
        let Self { count, block, local, remote } = self;
        let side = |stride: Option<usize>| {
            let stride = isize::try_from(stride.unwrap_or(block)).ok()?;
            Blocks::new(count, block, stride, size_of::<T>()).ok()
        };
        let (Some(here), Some(there)) = (side(local), side(remote)) else {
            panic!("{self:?} spans more than the address space");
        };
        check_range(0, here.extent() / size_of::<T>(), len);
        [here, there]
    }
}
