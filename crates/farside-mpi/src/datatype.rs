//! The layouts of the host's datatypes, read back from how they were made and kept until they are freed.

use crate::abi::Handle;
use crate::element::{class_of, kernel};
use crate::failure::{Failure, Result, call, failure};
use crate::host::{copy_nothing, host};
use crate::registry::Registry;
use farside_core::api::lock;
use farside_core::api::stack::with_room;
use farside_core::api::window::{AccumulateOp, Class, Element, Function, Kernel, Layout};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

pub static DATATYPES: Registry<Datatype> = Registry::new();

/// The key of the attribute that tells when a datatype is freed. Its lock is held to add a datatype.
static KEY: Mutex<Option<c_int>> = Mutex::new(None);

#[derive(Clone)]
pub struct Datatype {
    /// Its size if any count of it is so many bytes from the buffer's address on, and otherwise 0.
    pub dense: usize,
    /// The predefined type that all its elements have, if one does.
    pub element: Option<Element>,
    /// `MPI_SUM` and its kernel, which most accumulates need.
    pub sum: Option<(Handle, Kernel)>,
    pub is_predefined: bool,
    layout: Layout,
    extent: isize,
}

/// How a datatype was made: by which constructor, from which numbers in its order, and from which types.
struct Recipe {
    combiner: c_int,
    numbers: Vec<isize>,
    types: Vec<Handle>,
}

impl Recipe {
    /// # Safety
    /// `handle` is a live datatype.
    unsafe fn of(handle: Handle) -> Result<Self> {
        let (host, mut combiner, mut counts) = (host(), 0, [0isize; 4]);
        let large = host.call.Type_get_envelope_c.zip(host.call.Type_get_contents_c);
        let [ints, addresses, counted, types] = counts.each_mut();
        // SAFETY: the caller's promise. An `int` that is written into a word of zeros is that number.
        unsafe {
            match large {
                Some((envelope, _)) => Failure::of_host(
                    "Type_get_envelope_c",
                    envelope(handle, ints, addresses, counted, types, &mut combiner),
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
        let [a, b, c, d] = counts;
        let (mut ints, mut addresses, mut counted, mut types) = (
            vec![0; a as usize],
            vec![0; b as usize],
            vec![0; c as usize],
            vec![0usize; d as usize],
        );
        let (pa, pb, pd) = (ints.as_mut_ptr(), addresses.as_mut_ptr(), types.as_mut_ptr());
        // SAFETY: each array has the length that the envelope gave.
        unsafe {
            match large {
                _ if combiner == host.mpi.COMBINER_NAMED => Ok(()),
                Some((_, contents)) => Failure::of_host(
                    "Type_get_contents_c",
                    contents(handle, a, b, c, d, pa, pb, counted.as_mut_ptr(), pd),
                ),
                None => {
                    call!(Type_get_contents(handle, a as c_int, b as c_int, d as c_int, pa, pb, pd))
                }
            }?;
        }
        let mut numbers: Vec<_> =
            ints.into_iter().map(|int| int as isize).chain(addresses).collect();
        // A constructor's large counts have the place that its `int`s would.
        let place = if combiner == host.mpi.COMBINER_SUBARRAY {
            1
        } else if combiner == host.mpi.COMBINER_DARRAY {
            3
        } else {
            0
        };
        numbers.splice(place..place, counted);
        // SAFETY: the host has written so many handles there.
        let read = |index| unsafe {
            host.read(types.as_ptr().byte_add(index * host.abi.handle_bytes()).cast())
        };
        Ok(Self { combiner, numbers, types: (0..types.len()).map(read).collect() })
    }

    /// Whether it is one of Fortran's parametrised types, which count as predefined, and of which class.
    fn fortran_class(&self, size: usize) -> Option<Class> {
        /// More digits or a wider exponent than `long double` has on x86.
        const QUAD: [isize; 2] = [18, 4931];
        let mpi = &host().mpi;
        let is_extended =
            |len| size == len && self.numbers.iter().zip(QUAD).all(|(&asked, most)| asked <= most);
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

    /// The layout that it makes of `parts`, which are its types.
    fn layout(&self, parts: &[Datatype]) -> Option<Layout> {
        let (mpi, numbers, is) =
            (&host().mpi, &self.numbers[..], |combiner| self.combiner == combiner);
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
            // The ranks lie in row-major order, whatever the array's.
            let (first, cycle) = (
                rank / grid[axis + 1..].iter().product::<isize>() % ranks * block,
                ranks.checked_mul(block)?,
            );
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
    /// The datatype of a handle that the program has passed. `alone` is a communicator that returns errors.
    ///
    /// # Safety
    /// It is null, or it is live for as long as the result is in use.
    #[inline]
    pub unsafe fn of<'a>(handle: Handle, alone: &Mutex<Handle>) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe {
            DATATYPES
                .get(handle.clean())
                .map_or_else(|| with_room(|| Self::learn(handle.clean(), alone)), Ok)
        }
    }

    /// Keeps what a predefined datatype is, before the program changes the name that tells it.
    ///
    /// # Safety
    /// The handle is null or live.
    pub unsafe fn remember_if_predefined(handle: Handle) -> Result<()> {
        let (mpi, handle) = (&host().mpi, handle.clean());
        // SAFETY: the caller's promise.
        unsafe {
            if !handle.is_null(mpi.DATATYPE_NULL) {
                let datatype = Self::read(handle)?;
                let _key = lock(&KEY);
                if datatype.is_predefined && DATATYPES.get(handle).is_none() {
                    DATATYPES.insert(handle, Arc::new(datatype));
                }
            }
        }
        Ok(())
    }

    #[cold]
    unsafe fn learn<'a>(handle: Handle, alone: &Mutex<Handle>) -> Result<&'a Self> {
        unsafe extern "C" fn forget(
            handle: Handle,
            _: c_int,
            _: *mut c_void,
            _: *mut c_void,
        ) -> c_int {
            DATATYPES.remove(handle.clean(), |_| true);
            0
        }
        if handle.is_null(host().mpi.DATATYPE_NULL) {
            return Err(failure!(ERR_TYPE, "a datatype is null"));
        }
        let mut key = lock(&KEY);
        // SAFETY: the caller's promise, and the callbacks have the standard's signatures.
        unsafe {
            if DATATYPES.get(handle).is_none() {
                let datatype = Self::read(handle)?;
                if !datatype.is_predefined {
                    // No routine asks whether a datatype is committed, but packing none of it checks that.
                    call!(Pack(&0, 0, handle, &mut 0, 1, &mut 0, *lock(alone)))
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

    /// Reads a datatype and its parts, depth first. Recursion could overflow a thread's small stack.
    unsafe fn read(handle: Handle) -> Result<Self> {
        // The datatypes whose parts are being read, each with the parts so far.
        let (mut unfinished, mut next) = (Vec::<(Handle, Recipe, Vec<Self>)>::new(), handle);
        // SAFETY: the caller's promise. The handles of derived parts are new, and are ours to free.
        unsafe {
            loop {
                let mut finished = DATATYPES.get(next).map(|known| (next, known.clone()));
                if finished.is_none() {
                    unfinished.push((next, Recipe::of(next)?, Vec::new()));
                }
                while let Some((whole, recipe, mut parts)) = unfinished.pop() {
                    if let Some((mut handle, part)) = finished.take() {
                        if !part.is_predefined {
                            call!(Type_free(&mut handle))?;
                        }
                        parts.push(part);
                    }
                    if let Some(&part) = recipe.types.get(parts.len()) {
                        next = part;
                        unfinished.push((whole, recipe, parts));
                        break;
                    }
                    finished = Some((whole, Self::assemble(whole, &recipe, &parts)?));
                }
                if let Some((_, datatype)) = finished {
                    return Ok(datatype);
                }
            }
        }
    }

    /// The datatype of `handle`, which `recipe` has made of `parts`.
    unsafe fn assemble(handle: Handle, recipe: &Recipe, parts: &[Self]) -> Result<Self> {
        let (mut lower, mut extent, mut size, mut name, mut len) = (0, 0, 0, [0; 256], 0);
        // SAFETY: the caller's promise. No host's names are that long.
        unsafe {
            call!(Type_get_extent(handle, &mut lower, &mut extent))?;
            if parts.is_empty() {
                call!(Type_size(handle, &mut size))?;
                call!(Type_get_name(handle, name.as_mut_ptr(), &mut len))?;
            }
        }
        let (size, name) = (size as usize, String::from_utf8_lossy(&name[..len as usize]));
        let class = recipe
            .fortran_class(size)
            .or((recipe.combiner == host().mpi.COMBINER_NAMED).then(|| class_of(&name)));
        let (layout, element) = match class {
            // Only this one has a gap inside.
            Some(class @ Class::IndexedInteger) if size == 6 => (
                Layout::list([Some(Layout::bytes(2)), Layout::bytes(4).shifted(4)]),
                Some(Element { class, size: 6 }),
            ),
            Some(class) => (Some(Layout::bytes(size)), Some(Element { class, size: size as u8 })),
            None => {
                let is_struct = recipe.combiner == host().mpi.COMBINER_STRUCT;
                let is_used = |&(index, part): &(usize, &Self)| {
                    part.layout.size() > 0 && !(is_struct && recipe.numbers[1 + index] == 0)
                };
                let mut elements =
                    parts.iter().enumerate().filter(is_used).map(|(_, part)| part.element);
                let first = elements.next().flatten();
                (recipe.layout(parts), first.filter(|_| elements.all(|element| element == first)))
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

    /// The layout of `count` of it.
    #[inline]
    pub fn layout(&self, count: i64) -> Result<Layout> {
        self.times(count as isize).ok_or_else(|| {
            failure!(ERR_COUNT, "count {count} is negative, or too large for its datatype")
        })
    }

    /// A part of an array of it. `pick` gets what is taken along the faster axes, its stride, and the next axis.
    fn in_array(
        &self,
        sizes: &[isize],
        order: isize,
        pick: impl Fn(&Layout, isize, usize) -> Option<Layout>,
    ) -> Option<Layout> {
        let axis =
            |turn| if order == host().mpi.ORDER_C as isize { sizes.len() - 1 - turn } else { turn };
        let next = |(inner, step): (Layout, isize), axis: usize| {
            Some((pick(&inner, step, axis)?, step.checked_mul(sizes[axis])?))
        };
        Some((0..sizes.len()).map(axis).try_fold((self.layout.clone(), self.extent), next)?.0)
    }
}
