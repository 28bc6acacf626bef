//! The layouts of the host's datatypes. Each is decoded with `MPI_Type_get_contents` on first use,
//! and cached until the datatype is freed.

use crate::abi::Handle;
use crate::element::{class_of, kernel};
use crate::failure::{Failure, Result, call, failure};
use crate::handle_table::HandleTable;
use crate::host::{copy_nothing, host};
use farside_core::api::lock;
use farside_core::api::stack::with_enough_stack;
use farside_core::api::window::{AccumulateKernel, AccumulateOp, Class, Element, Function, Layout};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

pub static DATATYPES: HandleTable<Datatype> = HandleTable::new();

/// The keyval of the attribute whose delete callback tells us that a datatype has been freed. The
/// mutex also serialises additions to [`DATATYPES`].
static KEYVAL: Mutex<Option<c_int>> = Mutex::new(None);

#[derive(Clone)]
pub struct Datatype {
    /// The datatype's size if it is dense, and otherwise 0. Dense means that any count of it is one
    /// contiguous run of bytes that starts at the buffer's address.
    pub dense: usize,
    /// The predefined type of all the datatype's elements, unless it mixes types.
    pub element: Option<Element>,
    /// The handle of `MPI_SUM` and its kernel for this type, cached because most accumulates are
    /// sums.
    pub sum: Option<(Handle, AccumulateKernel)>,
    pub is_predefined: bool,
    layout: Layout,
    extent: isize,
}

/// How a datatype was made: its constructor, the constructor's numeric arguments in order, and its
/// datatype arguments.
struct TypeContents {
    combiner: c_int,
    numbers: Vec<isize>,
    types: Vec<Handle>,
}

impl TypeContents {
    /// # Safety
    /// `handle` is a live datatype.
    unsafe fn of(handle: Handle) -> Result<Self> {
        let host = host();
        let mut combiner = 0;
        let mut counts = [0isize; 4];
        let large = host.call.Type_get_envelope_c.zip(host.call.Type_get_contents_c);
        let [ints, addresses, large_counts, types] = counts.each_mut();
        // SAFETY: the caller's promise. On a little-endian CPU, writing an `int` count into a
        // zeroed `isize` gives the same number.
        unsafe {
            match large {
                Some((envelope, _)) => Failure::of_host(
                    "Type_get_envelope_c",
                    envelope(handle, ints, addresses, large_counts, types, &mut combiner),
                ),
                None => call!(Type_get_envelope(
                    handle,
                    (&raw mut *ints).cast(),
                    (&raw mut *addresses).cast(),
                    (&raw mut *types).cast(),
                    &mut combiner
                )),
            }?;
        }
        let [n_ints, n_addresses, n_large, n_types] = counts;
        let mut ints = vec![0; n_ints as usize];
        let mut addresses = vec![0; n_addresses as usize];
        let mut large_counts = vec![0; n_large as usize];
        let mut types = vec![0usize; n_types as usize];
        let (ints_out, addresses_out, types_out) =
            (ints.as_mut_ptr(), addresses.as_mut_ptr(), types.as_mut_ptr());
        // SAFETY: each array has the length that the envelope gave.
        unsafe {
            match large {
                _ if combiner == host.mpi.COMBINER_NAMED => Ok(()),
                Some((_, get_contents)) => Failure::of_host(
                    "Type_get_contents_c",
                    get_contents(
                        handle,
                        n_ints,
                        n_addresses,
                        n_large,
                        n_types,
                        ints_out,
                        addresses_out,
                        large_counts.as_mut_ptr(),
                        types_out,
                    ),
                ),
                None => {
                    call!(Type_get_contents(
                        handle,
                        n_ints as c_int,
                        n_addresses as c_int,
                        n_types as c_int,
                        ints_out,
                        addresses_out,
                        types_out
                    ))
                }
            }?;
        }
        let mut numbers: Vec<_> =
            ints.into_iter().map(|int| int as isize).chain(addresses).collect();
        // Insert the large counts where the constructor's `int` form has those arguments.
        let position = if combiner == host.mpi.COMBINER_SUBARRAY {
            1
        } else if combiner == host.mpi.COMBINER_DARRAY {
            3
        } else {
            0
        };
        numbers.splice(position..position, large_counts);
        // SAFETY: the host has written `types.len()` handles there, packed at its own handle width.
        let read = |index| unsafe {
            host.read(types.as_ptr().byte_add(index * host.abi.handle_bytes()).cast())
        };
        Ok(Self { combiner, numbers, types: (0..types.len()).map(read).collect() })
    }

    /// The class of a parametrised Fortran type (`MPI_Type_create_f90_*`), or `None` for any other
    /// type. MPI counts these types as predefined.
    fn fortran_class(&self, size: usize) -> Option<Class> {
        /// The decimal precision and exponent range of x86's `long double`. Asking for more gives a
        /// 128-bit float.
        const LONG_DOUBLE_LIMITS: [isize; 2] = [18, 4931];
        let mpi = &host().mpi;
        let is_extended = |len| {
            size == len
                && self.numbers.iter().zip(LONG_DOUBLE_LIMITS).all(|(&asked, most)| asked <= most)
        };
        Some(match self.combiner {
            kind if kind == mpi.COMBINER_F90_INTEGER => Class::Signed,
            kind if kind == mpi.COMBINER_F90_REAL => {
                if is_extended(16) {
                    Class::Extended
                } else {
                    Class::Float
                }
            }
            kind if kind == mpi.COMBINER_F90_COMPLEX => {
                if is_extended(32) {
                    Class::ExtendedComplex
                } else {
                    Class::Complex
                }
            }
            _ => return None,
        })
    }

    /// The layout that this constructor builds from `parts`, the decoded form of `self.types`.
    fn layout(&self, parts: &[Datatype]) -> Option<Layout> {
        let mpi = &host().mpi;
        let numbers = &self.numbers[..];
        let is = |combiner| self.combiner == combiner;
        let count = numbers.first().map_or(0, |&count| count as usize);
        if is(mpi.COMBINER_STRUCT) {
            return Layout::list(
                (0..count).map(|i| parts[i].times(numbers[1 + i])?.shifted(numbers[1 + count + i])),
            );
        }
        let part = parts.first()?;
        let scale = |is_in_bytes| if is_in_bytes { 1 } else { part.extent };
        if is(mpi.COMBINER_DUP) || is(mpi.COMBINER_RESIZED) {
            Some(part.layout.clone())
        } else if is(mpi.COMBINER_CONTIGUOUS) {
            part.times(numbers[0])
        } else if is(mpi.COMBINER_VECTOR) || is(mpi.COMBINER_HVECTOR) {
            part.times(numbers[1])?
                .repeat(count, numbers[2].checked_mul(scale(is(mpi.COMBINER_HVECTOR)))?)
        } else if is(mpi.COMBINER_INDEXED) || is(mpi.COMBINER_HINDEXED) {
            let scale = scale(is(mpi.COMBINER_HINDEXED));
            Layout::list((0..count).map(|i| {
                part.times(numbers[1 + i])?.shifted(numbers[1 + count + i].checked_mul(scale)?)
            }))
        } else if is(mpi.COMBINER_INDEXED_BLOCK) || is(mpi.COMBINER_HINDEXED_BLOCK) {
            let (block, scale) = (part.times(numbers[1])?, scale(is(mpi.COMBINER_HINDEXED_BLOCK)));
            Layout::list(
                numbers[2..].iter().map(|start| block.clone().shifted(start.checked_mul(scale)?)),
            )
        } else if is(mpi.COMBINER_SUBARRAY) {
            let [sizes, lens, starts] =
                [0, 1, 2].map(|array| &numbers[1 + array * count..][..count]);
            part.in_array(sizes, numbers[1 + 3 * count], |inner, step, axis| {
                inner.repeat(lens[axis] as usize, step)?.shifted(starts[axis].checked_mul(step)?)
            })
        } else if is(mpi.COMBINER_DARRAY) {
            Self::distributed(numbers, part)
        } else {
            None
        }
    }

    /// The layout of an `MPI_Type_create_darray` type.
    fn distributed(numbers: &[isize], part: &Datatype) -> Option<Layout> {
        let (mpi, rank, axes) = (&host().mpi, numbers[1], numbers[2] as usize);
        let [sizes, kinds, blocks, grid] =
            [0, 1, 2, 3].map(|array| &numbers[3 + array * axes..][..axes]);
        part.in_array(sizes, numbers[3 + 4 * axes], |inner, step, axis| {
            let (size, ranks, kind) = (sizes[axis], grid[axis], kinds[axis] as c_int);
            let block = match blocks[axis] {
                _ if kind == mpi.DISTRIBUTE_NONE => size,
                given if given != mpi.DISTRIBUTE_DFLT_DARG as isize => given,
                _ if kind == mpi.DISTRIBUTE_BLOCK => (size + ranks - 1) / ranks,
                _ => 1,
            }
            .max(1);
            // The process grid is in row-major order, whatever the order of the array.
            let first = rank / grid[axis + 1..].iter().product::<isize>() % ranks * block;
            let cycle = ranks.checked_mul(block)?;
            let whole = (size - first + cycle - block).max(0) / cycle;
            let last = first + whole * cycle;
            Layout::list([
                inner
                    .repeat(block as usize, step)?
                    .repeat(whole as usize, cycle.checked_mul(step)?)?
                    .shifted(first.checked_mul(step)?),
                inner.repeat((size - last).max(0) as usize, step)?.shifted(last.checked_mul(step)?),
            ])
        })
    }
}

impl Datatype {
    /// The datatype for a handle that the program has passed. `comm_self` is a communicator with
    /// `MPI_ERRORS_RETURN`, used to check that the datatype is committed.
    ///
    /// # Safety
    /// The handle is null, or stays live for as long as the result is in use.
    #[inline]
    pub unsafe fn of<'a>(handle: Handle, comm_self: &Mutex<Handle>) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe {
            DATATYPES.get(handle.masked()).map_or_else(
                || with_enough_stack(|| Self::decode_and_cache(handle.masked(), comm_self)),
                Ok,
            )
        }
    }

    /// Caches a predefined datatype before `MPI_Type_set_name` changes the name by which its class
    /// is recognised.
    ///
    /// # Safety
    /// The handle is null or live.
    pub unsafe fn remember_if_predefined(handle: Handle) -> Result<()> {
        let (mpi, handle) = (&host().mpi, handle.masked());
        // SAFETY: the caller's promise.
        unsafe {
            if !handle.is_null(mpi.DATATYPE_NULL) {
                let datatype = Self::read(handle)?;
                let _key = lock(&KEYVAL);
                if datatype.is_predefined && DATATYPES.get(handle).is_none() {
                    DATATYPES.insert(handle, Arc::new(datatype));
                }
            }
        }
        Ok(())
    }

    #[cold]
    unsafe fn decode_and_cache<'a>(handle: Handle, comm_self: &Mutex<Handle>) -> Result<&'a Self> {
        unsafe extern "C" fn forget(
            handle: Handle,
            _: c_int,
            _: *mut c_void,
            _: *mut c_void,
        ) -> c_int {
            DATATYPES.remove(handle.masked(), |_| true);
            0
        }
        if handle.is_null(host().mpi.DATATYPE_NULL) {
            return Err(failure!(ERR_TYPE, "a datatype is null"));
        }
        let mut key = lock(&KEYVAL);
        // SAFETY: the caller's promise, and the callbacks have the standard's signatures.
        unsafe {
            if DATATYPES.get(handle).is_none() {
                let datatype = Self::read(handle)?;
                if !datatype.is_predefined {
                    // MPI has no query for whether a datatype is committed, but packing zero
                    // elements fails if it is not.
                    call!(Pack(&0, 0, handle, &mut 0, 1, &mut 0, *lock(comm_self)))
                        .map_err(|_| failure!(ERR_TYPE, "a datatype has not been committed"))?;
                    let mut new = 0;
                    if key.is_none() {
                        call!(Type_create_keyval(
                            copy_nothing as _,
                            forget as _,
                            &mut new,
                            null_mut()
                        ))?;
                    }
                    call!(Type_set_attr(handle, *key.get_or_insert(new), null_mut()))?;
                }
                DATATYPES.insert(handle, Arc::new(datatype));
            }
            DATATYPES
                .get(handle)
                .ok_or_else(|| failure!(ERR_TYPE, "a datatype was freed during the call"))
        }
    }

    /// Decodes a datatype and its parts, depth first. It uses an explicit stack, because recursion
    /// could overflow a small thread stack.
    unsafe fn read(handle: Handle) -> Result<Self> {
        // The datatypes whose parts are being read, each with the parts so far.
        let mut unfinished = Vec::<(Handle, TypeContents, Vec<Self>)>::new();
        let mut next = handle;
        // SAFETY: the caller's promise. The handles of derived parts are new, and are ours to free.
        unsafe {
            loop {
                let mut finished = DATATYPES.get(next).map(|known| (next, known.clone()));
                if finished.is_none() {
                    unfinished.push((next, TypeContents::of(next)?, Vec::new()));
                }
                while let Some((whole, contents, mut parts)) = unfinished.pop() {
                    if let Some((mut handle, part)) = finished.take() {
                        if !part.is_predefined {
                            call!(Type_free(&mut handle))?;
                        }
                        parts.push(part);
                    }
                    if let Some(&part) = contents.types.get(parts.len()) {
                        next = part;
                        unfinished.push((whole, contents, parts));
                        break;
                    }
                    finished = Some((whole, Self::assemble(whole, &contents, &parts)?));
                }
                if let Some((_, datatype)) = finished {
                    return Ok(datatype);
                }
            }
        }
    }

    /// Builds the datatype for `handle` from its constructor's arguments and its decoded `parts`.
    unsafe fn assemble(handle: Handle, contents: &TypeContents, parts: &[Self]) -> Result<Self> {
        let (mut lower, mut extent, mut size, mut name, mut len) = (0, 0, 0, [0; 256], 0);
        // SAFETY: the caller's promise. No host's `MPI_MAX_OBJECT_NAME` exceeds 256.
        unsafe {
            call!(Type_get_extent(handle, &mut lower, &mut extent))?;
            if parts.is_empty() {
                call!(Type_size(handle, &mut size))?;
                call!(Type_get_name(handle, name.as_mut_ptr(), &mut len))?;
            }
        }
        let (size, name) = (size as usize, String::from_utf8_lossy(&name[..len as usize]));
        let class = contents
            .fortran_class(size)
            .or((contents.combiner == host().mpi.COMBINER_NAMED).then(|| class_of(&name)));
        let (layout, element) = match class {
            // `MPI_SHORT_INT` is the only predefined type with padding between its fields.
            Some(class @ Class::IndexedInteger) if size == 6 => (
                Layout::list([Some(Layout::bytes(2)), Layout::bytes(4).shifted(4)]),
                Some(Element { class, size: 6 }),
            ),
            Some(class) => (Some(Layout::bytes(size)), Some(Element { class, size: size as u8 })),
            None => {
                let is_struct = contents.combiner == host().mpi.COMBINER_STRUCT;
                let is_used = |&(index, part): &(usize, &Self)| {
                    part.layout.size() > 0 && !(is_struct && contents.numbers[1 + index] == 0)
                };
                let mut elements =
                    parts.iter().enumerate().filter(is_used).map(|(_, part)| part.element);
                let first = elements.next().flatten();
                (contents.layout(parts), first.filter(|_| elements.all(|element| element == first)))
            }
        };
        let layout = layout.ok_or_else(|| {
            failure!(
                ERR_TYPE,
                "a datatype spans more than the address space, or is of an unknown kind"
            )
        })?;
        let dense =
            if layout.is_contiguous() && layout.hull() == (0..extent) { layout.size() } else { 0 };
        let sum = element
            .and_then(|element| kernel(AccumulateOp { element, function: Function::Sum }))
            .map(|kernel| (host().mpi.SUM, kernel));
        Ok(Self { dense, element, sum, is_predefined: class.is_some(), layout, extent })
    }

    #[inline]
    fn times(&self, count: isize) -> Option<Layout> {
        self.layout.repeat(count.try_into().ok()?, self.extent)
    }

    /// The layout of `count` elements of this datatype.
    #[inline]
    pub fn layout(&self, count: i64) -> Result<Layout> {
        self.times(count as isize).ok_or_else(|| {
            failure!(ERR_COUNT, "count {count} is negative, or too large for its datatype")
        })
    }

    /// The layout of a selection from an array of this datatype, built from the fastest axis
    /// outward. For each axis, `pick` gets the layout selected along the faster axes, the axis's
    /// stride in bytes, and the axis's index.
    fn in_array(
        &self,
        sizes: &[isize],
        order: isize,
        pick: impl Fn(&Layout, isize, usize) -> Option<Layout>,
    ) -> Option<Layout> {
        let axis = |index| {
            if order == host().mpi.ORDER_C as isize { sizes.len() - 1 - index } else { index }
        };
        let next = |(inner, step): (Layout, isize), axis: usize| {
            Some((pick(&inner, step, axis)?, step.checked_mul(sizes[axis])?))
        };
        Some((0..sizes.len()).map(axis).try_fold((self.layout.clone(), self.extent), next)?.0)
    }
}
