//! Requests.

use crate::error::{Error, Result};
use crate::inspect;
use bytemuck::Pod;
use farside_core::api::{self, Bytes, Value};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

/// A nonblocking collective, or runs of a plan, that a [`Scope`](crate::Scope) has started.
///
/// It goes on whether or not anyone waits. Dropping the request leaves it to the end of the scope.
/// Threads may wait for different requests at once, in any order.
pub struct Request<'scope, T = ()> {
    /// `None` if it succeeded as it started.
    pending: Option<api::Request>,
    value: Option<Arc<Value>>,
    /// Makes the result out of what the engine has left in `value`.
    convert: fn(T) -> T,
    scope: PhantomData<&'scope ()>,
}

impl<T: Pod> Request<'_, T> {
    #[inline]
    pub(crate) fn new(
        pending: Option<api::Request>,
        value: Option<Arc<Value>>,
        convert: fn(T) -> T,
    ) -> Self {
        Self { pending, value, convert, scope: PhantomData }
    }

    /// Waits for its end, and does its work meanwhile.
    ///
    /// # Errors
    /// If it was cancelled, if the team's members started different calls, or if one has exited.
    #[inline]
    #[track_caller]
    pub fn wait(self) -> Result<T> {
        let _call = inspect::enter("Request::wait");
        if let Some(pending) = &self.pending {
            pending.wait().map_err(|cause| Error::of_request("Request::wait", &cause))?;
        }
        let mut result = [T::zeroed()];
        if let Some(value) = &self.value {
            Bytes::of_mut(&mut result).copy_from(value.bytes(size_of::<T>()));
        }
        Ok((self.convert)(result[0]))
    }

    /// Does the work that is ready, and returns whether [`wait`](Self::wait) would return at once.
    #[track_caller]
    pub fn test(&self) -> bool {
        let _call = inspect::enter("Request::test");
        self.pending.as_ref().is_none_or(|pending| pending.test().is_some())
    }

    /// Waits until one of the requests has ended, and returns its index, or `None` if there are none.
    #[track_caller]
    pub fn wait_any(requests: &[Self]) -> Option<usize> {
        let _call = inspect::enter("Request::wait_any");
        let pending = requests.iter().filter_map(|request| request.pending.as_ref());
        let done = requests.iter().position(|request| request.pending.is_none());
        done.or_else(|| api::Request::any(pending, true))
    }
}

impl<T> fmt::Debug for Request<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_ended = self.pending.as_ref().is_none_or(|pending| pending.outcome().is_some());
        f.debug_struct("Request").field("has_ended", &has_ended).finish()
    }
}
