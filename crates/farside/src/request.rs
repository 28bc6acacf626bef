//! Requests.

use crate::error::{Error, Result};
use crate::inspect;
use bytemuck::Pod;
use farside_core::api::{self, Bytes, Value};
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

/// A nonblocking collective, or runs of a plan, that a [`Scope`](crate::Scope) has started.
///
/// The operation makes progress whether or not a thread waits for it. If the request is dropped,
/// the end of the scope waits instead. Threads may wait for different requests at once, in any
/// order.
///
/// A request is also a [`Future`], for an executor that runs inside the scope. Each poll is a [`test`](Self::test), and a poll
/// that finds the request pending asks to be polled again at once. So the executor stays busy, as a thread does in a wait.
pub struct Request<'scope, T = ()> {
    /// `None` if the operation had already succeeded when its start returned.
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

    /// Waits until the operation is complete, and makes progress on it meanwhile.
    ///
    /// # Errors
    /// If the operation was cancelled, if the team's members started different calls, or if a
    /// member has exited.
    #[inline]
    #[track_caller]
    pub fn wait(self) -> Result<T> {
        self.result()
    }

    #[inline]
    #[track_caller]
    fn result(&self) -> Result<T> {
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

    /// Makes progress without blocking, and returns whether [`wait`](Self::wait) would return at
    /// once.
    #[track_caller]
    pub fn test(&self) -> bool {
        let _call = inspect::enter("Request::test");
        self.pending.as_ref().is_none_or(|pending| pending.test().is_some())
    }

    /// Waits until one of `requests` has ended, and returns its index. Returns `None` if `requests`
    /// is empty.
    #[track_caller]
    pub fn wait_any(requests: &[Self]) -> Option<usize> {
        let _call = inspect::enter("Request::wait_any");
        let pending = requests.iter().filter_map(|request| request.pending.as_ref());
        let done = requests.iter().position(|request| request.pending.is_none());
        done.or_else(|| api::Request::any(pending, true))
    }
}

impl<T: Pod> Future for Request<'_, T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if self.test() {
            return Poll::Ready(self.result());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<T> fmt::Debug for Request<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_ended = self.pending.as_ref().is_none_or(|pending| pending.outcome().is_some());
        f.debug_struct("Request").field("has_ended", &has_ended).finish()
    }
}
