//! Puts, gets and accumulates.
//!
//! Each first tries for a plain copy or a short fold, with one dense datatype on both sides.

use crate::abi::Handle;
use crate::datatype::{DATATYPES, Datatype};
use crate::element::{function_of, updating_function_of};
use crate::export::window_routines;
use crate::failure::{Failure, Result, call, failure, present};
use crate::host::host;
use crate::win::Win;
use farside_core::api::stack::with_room;
use farside_core::api::window::{AccumulateOp, Buffer, Class, Function, Layout, Transfer, Verb};
use farside_core::api::{Access, Bytes, Read, Write};
use std::ffi::{c_int, c_void};

/// A null buffer is `MPI_BOTTOM` if its datatype has addresses, and none of those is in the first page.
const LOWEST_ADDRESS: isize = 4096;

#[cold]
fn null_buffer() -> Failure {
    failure!(
        ERR_BUFFER,
        "a buffer is null, but its count is not 0 and its datatype has no absolute addresses"
    )
}

/// A buffer of the origin, as the program describes it.
#[derive(Clone, Copy)]
pub struct Here(pub *const u8, pub i64, pub Handle);

/// One of the target: a rank, a displacement, a count and a datatype.
#[derive(Clone, Copy)]
pub struct There(pub c_int, pub isize, pub i64, pub Handle);

// Every function below is unsafe as the routines are: buffers and datatypes are what the program says.

impl Here {
    /// Its bytes and its datatype, if it is the same run of bytes as `there`.
    #[inline(always)]
    unsafe fn twin_of<'a, A: Access>(self, there: There) -> Option<(Bytes<'a, A>, &'a Datatype)> {
        let Self(address, count, datatype) = self;
        if address.is_null() {
            return None;
        }
        // SAFETY: see above.
        unsafe {
            let known = DATATYPES
                .quick(datatype.clean())
                .filter(|_| count == there.2 && datatype.clean() == there.3.clean())?;
            let len = known.dense.checked_mul(count as usize).filter(|&len| len > 0)?;
            Some((Bytes::new(address, len), known))
        }
    }

    #[inline]
    unsafe fn buffer<'a, A: Access>(
        self,
        win: &Win,
    ) -> Result<(Buffer<'a, A>, &'a Datatype, bool)> {
        // SAFETY: see above.
        unsafe {
            let datatype = Datatype::of(self.2, &win.fabric.alone)?;
            let layout = datatype.layout(self.1)?;
            let is_empty = layout.size() == 0;
            if self.0.is_null() && !is_empty && layout.hull().start < LOWEST_ADDRESS {
                return Err(null_buffer());
            }
            Ok((Buffer::new(self.0, layout), datatype, is_empty))
        }
    }
}

/// Any transfer. An accumulate has a `function`.
#[inline(never)]
pub unsafe fn transfer(
    win: &Win,
    function: Option<Function>,
    source: Option<Here>,
    result: Option<Here>,
    there: There,
    notify: Option<c_int>,
) -> Result<()> {
    let There(rank, displacement, count, datatype) = there;
    if rank == host().mpi.PROC_NULL {
        return Ok(());
    }
    // SAFETY: see above.
    unsafe {
        let source = source
            .filter(|_| function != Some(Function::Keep))
            .map(|source| source.buffer::<Read>(win))
            .transpose()?;
        let (result, datatype) = (
            result.map(|result| result.buffer::<Write>(win)).transpose()?,
            Datatype::of(datatype, &win.fabric.alone)?,
        );
        let target = datatype.layout(count)?;
        let verb = match function {
            Some(function) if target.size() > 0 => {
                let sides = source
                    .iter()
                    .map(|side| (side.1, side.2))
                    .chain(result.iter().map(|side| (side.1, side.2)));
                let is_shared = |element: &_| {
                    sides
                        .into_iter()
                        .all(|(other, is_empty)| is_empty || other.element == Some(*element))
                };
                let element = datatype.element.filter(is_shared).ok_or_else(|| {
                    failure!(
                        ERR_TYPE,
                        "an accumulate's datatypes must all consist of one predefined type"
                    )
                })?;
                Verb::Accumulate(AccumulateOp { element, function })
            }
            _ if source.is_some() => Verb::Put,
            _ => Verb::Get,
        };
        let (source, result) = (source.map(|side| side.0), result.map(|side| side.0));
        let transfer = Transfer { verb, source, result, rank: rank as usize, displacement, target };
        let notify = notify.map(|index| index as usize);
        Ok(with_room(|| win.window.start_transfer(&transfer, notify))?)
    }
}

#[inline(always)]
pub unsafe fn put_directly(win: &Win, source: Here, there: There) -> Option<()> {
    // SAFETY: see above.
    let (bytes, _) = unsafe { source.twin_of::<Read>(there) }?;
    win.window.direct(there.0 as usize, there.1, bytes.len())?.copy_from(bytes);
    Some(())
}

#[inline(always)]
pub unsafe fn get_directly(win: &Win, result: Here, there: There) -> Option<()> {
    // SAFETY: see above.
    let (bytes, _) = unsafe { result.twin_of::<Write>(there) }?;
    bytes.copy_from(win.window.direct(there.0 as usize, there.1, bytes.len())?);
    Some(())
}

/// `takes` says whether the routine allows the datatype.
#[inline(always)]
unsafe fn fold_directly(
    win: &Win,
    op: Handle,
    source: Here,
    result: Option<Here>,
    there: There,
    takes: impl FnOnce(&Datatype) -> bool,
) -> Option<()> {
    // SAFETY: see above.
    let ((bytes, datatype), result) = unsafe {
        (
            source.twin_of(there).filter(|(_, datatype)| takes(datatype))?,
            match result {
                Some(result) => Some(result.twin_of(there)?.0),
                None => None,
            },
        )
    };
    let kernel = match datatype.sum {
        Some((sum, kernel)) if op.clean() == sum => kernel,
        _ => win
            .window
            .kernel(AccumulateOp { element: datatype.element?, function: function_of(op).ok()? })?,
    };
    win.window.accumulate_directly((there.0 as usize, there.1), kernel, bytes, result)
}

unsafe fn fetch_and_op(
    win: &Win,
    op: Handle,
    [source, result]: [Here; 2],
    there: There,
) -> Result<()> {
    // SAFETY: see above.
    unsafe {
        if there.0 != host().mpi.PROC_NULL
            && !Datatype::of(there.3, &win.fabric.alone)?.is_predefined
        {
            return Err(failure!(ERR_TYPE, "a fetch-and-op takes a predefined datatype"));
        }
        transfer(win, Some(function_of(op)?), Some(source), Some(result), there, None)
    }
}

unsafe fn compare_and_swap(
    win: &Win,
    [new, expected, result]: [*const u8; 3],
    There(rank, displacement, _, datatype): There,
) -> Result<()> {
    const WIDEST: usize = 16;
    if rank == host().mpi.PROC_NULL {
        return Ok(());
    }
    // SAFETY: see above. `operand` outlasts the flush.
    unsafe {
        let datatype = Datatype::of(datatype, &win.fabric.alone)?;
        let element = datatype
            .element
            .filter(|element| matches!(element.class, Class::Signed | Class::Unsigned))
            .filter(|_| datatype.is_predefined && (1..=WIDEST).contains(&datatype.dense));
        let element = element.ok_or_else(|| {
            failure!(ERR_TYPE, "a compare-and-swap takes a predefined integer, logical or byte")
        })?;
        if [new, expected, result].iter().any(|buffer| buffer.is_null()) {
            return Err(null_buffer());
        }
        let (len, mut operand) = (datatype.dense, [0u8; 2 * WIDEST]);
        let operand = Bytes::of_mut(&mut operand[..2 * len]);
        operand.part(0, len).copy_from(Bytes::<Read>::new(new, len));
        operand.part(len, len).copy_from(Bytes::<Read>::new(expected, len));
        let transfer = Transfer {
            verb: Verb::Accumulate(AccumulateOp { element, function: Function::CompareSwap }),
            source: Some(Buffer::whole(operand.readable())),
            result: Some(Buffer::whole(Bytes::new(result, len))),
            rank: rank as usize,
            displacement,
            target: Layout::bytes(len),
        };
        let started = with_room(|| win.window.start_transfer(&transfer, None));
        Ok(started.and(win.window.flush_local(Some(rank as usize)))?)
    }
}

/// Waits until a transfer's buffers are free, and gives the program a request that is complete. The host
/// could not ask us about one that is not.
unsafe fn completed(win: &Win, rank: c_int, request: *mut Handle) -> Result<()> {
    unsafe extern "C" fn query(_: *mut c_void, status: *mut c_void) -> c_int {
        let host = host();
        // SAFETY: the host gives a status to fill in.
        unsafe {
            (host.call.Status_set_cancelled)(status, 0)
                | (host.call.Status_set_elements)(status, host.mpi.BYTE, 0)
        }
    }
    extern "C" fn ignore() -> c_int {
        0
    }
    if rank != host().mpi.PROC_NULL {
        win.window.flush_local(Some(rank as usize))?;
    }
    // SAFETY: see above. `ignore` suits any arguments.
    unsafe {
        call!(Grequest_start(
            query as _,
            ignore as _,
            ignore as _,
            std::ptr::null_mut(),
            present(request)?
        ))?;
        call!(Grequest_complete(host().read(request)))
    }
}

/// Each routine with counts of one width, and its form with a request.
macro_rules! with_counts {
    ($count:ty: $put:ident $rput:ident, $get:ident $rget:ident, $accumulate:ident $raccumulate:ident, $fetch:ident $rfetch:ident) => {
        with_request!($put $rput (from: *const u8, n: $count, ty: Handle, rank: c_int, at: isize, m: $count, its: Handle) |win, rank|
            put_directly(win, Here(from, n.into(), ty), There(rank, at, m.into(), its)),
            transfer(win, None, Some(Here(from, n.into(), ty)), None, There(rank, at, m.into(), its), None));
        with_request!($get $rget (to: *mut u8, n: $count, ty: Handle, rank: c_int, at: isize, m: $count, its: Handle) |win, rank|
            get_directly(win, Here(to, n.into(), ty), There(rank, at, m.into(), its)),
            transfer(win, None, None, Some(Here(to, n.into(), ty)), There(rank, at, m.into(), its), None));
        with_request!($accumulate $raccumulate (from: *const u8, n: $count, ty: Handle, rank: c_int, at: isize, m: $count, its: Handle, op: Handle) |win, rank|
            fold_directly(win, op, Here(from, n.into(), ty), None, There(rank, at, m.into(), its), |_| true),
            transfer(win, Some(updating_function_of(op)?), Some(Here(from, n.into(), ty)), None, There(rank, at, m.into(), its), None));
        with_request!($fetch $rfetch (from: *const u8, n: $count, ty: Handle, to: *mut u8, k: $count, old: Handle, rank: c_int, at: isize, m: $count, its: Handle, op: Handle) |win, rank|
            fold_directly(win, op, Here(from, n.into(), ty), Some(Here(to, k.into(), old)), There(rank, at, m.into(), its), |_| true),
            transfer(win, Some(function_of(op)?), Some(Here(from, n.into(), ty)), Some(Here(to, k.into(), old)), There(rank, at, m.into(), its), None));
    };
}

macro_rules! with_request {
    ($plain:ident $requested:ident ($($argument:ident: $type:ty),*) |$win:ident, $rank:ident| $quick:expr, $body:expr) => {
        window_routines! {
            $plain($($argument: $type,)* $win: Handle) [$quick] |$win| $body?;
            $requested($($argument: $type,)* $win: Handle, request: *mut Handle) |$win| {
                if $quick.is_none() { $body?; }
                completed($win, $rank, request)?;
            };
        }
    };
}

with_counts!(c_int: MPI_Put MPI_Rput, MPI_Get MPI_Rget, MPI_Accumulate MPI_Raccumulate, MPI_Get_accumulate MPI_Rget_accumulate);
with_counts!(i64: MPI_Put_c MPI_Rput_c, MPI_Get_c MPI_Rget_c, MPI_Accumulate_c MPI_Raccumulate_c, MPI_Get_accumulate_c MPI_Rget_accumulate_c);

window_routines! {
    MPI_Fetch_and_op(from: *const u8, to: *mut u8, ty: Handle, rank: c_int, at: isize, op: Handle, win: Handle)
        [fold_directly(win, op, Here(from, 1, ty), Some(Here(to, 1, ty)), There(rank, at, 1, ty), |datatype| datatype.is_predefined)]
        |win| fetch_and_op(win, op, [Here(from, 1, ty), Here(to, 1, ty)], There(rank, at, 1, ty))?;
    MPI_Compare_and_swap(new: *const u8, expected: *const u8, to: *mut u8, ty: Handle, rank: c_int, at: isize, win: Handle) |win|
        compare_and_swap(win, [new, expected, to], There(rank, at, 1, ty))?;
}
