//! Nonblocking operations, and the scope that completes them.

use crate::element::RemoteCell;
use crate::error::Result;
use crate::number::AtomicInteger;
use crate::remote::Remote;
use crate::signal::{Signal, SignalOp};
use bytemuck::Pod;
use farside_core::transport::shm;
use std::fmt;
use std::marker::PhantomData;

/// Runs `work`, and returns once every operation that it started in the scope is complete.
///
/// An operation borrows its buffers until then. The library ends the scope, so no `mem::forget` can
/// free a buffer that is in flight.
///
/// ```
/// # farside::run(|job| {
/// let table = job.array::<u64>(8)?;
/// let mut rows = vec![[1; 8]; job.pes()];
/// farside::nonblocking(|scope| {
///     for (pe, row) in rows.iter_mut().enumerate() {
///         scope.get(table.on(pe), 0, row);
///     }
///     Ok(())
/// })?;
/// assert_eq!(rows[0], [0; 8]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
///
/// # Errors
/// That of `work`.
pub fn nonblocking<'env, R>(
    work: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
) -> Result<R> {
    let scope = Scope { lifetimes: PhantomData };
    let outcome = work(&scope);
    shm::complete_writes();
    outcome
}

/// Starts operations that are complete by the end of [`nonblocking`].
///
/// They panic as their blocking forms do. Between PEs that share memory, a put, a get or an atomic
/// is fastest when done at once, so there it is.
pub struct Scope<'scope, 'env: 'scope> {
    /// Both are invariant, and the scope stays on its thread.
    lifetimes: PhantomData<(*mut &'scope (), *mut &'env ())>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts [`Remote::put`].
    #[inline]
    #[track_caller]
    pub fn put<T: Pod>(&self, dest: Remote<'scope, T>, offset: usize, source: &'scope [T]) {
        dest.put(offset, source);
    }

    /// Starts [`Remote::get`].
    #[inline]
    #[track_caller]
    pub fn get<T: Pod>(&self, source: Remote<'scope, T>, offset: usize, dest: &'scope mut [T]) {
        source.get(offset, dest);
    }

    /// Starts [`Remote::put_with_signal`].
    #[inline]
    #[track_caller]
    pub fn put_with_signal<T: Pod>(
        &self,
        dest: Remote<'scope, T>,
        offset: usize,
        source: &'scope [T],
        signal: &'scope Signal<'scope>,
        change: SignalOp,
    ) {
        dest.put_with_signal(offset, source, signal, change);
    }

    /// Starts [`RemoteCell::fetch_add`], whose result goes to `old`.
    #[inline]
    pub fn fetch_add<T: AtomicInteger>(
        &self,
        cell: RemoteCell<'scope, T>,
        value: T,
        old: &'scope mut T,
    ) {
        *old = cell.fetch_add(value);
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
