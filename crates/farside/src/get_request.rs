//! The request of one get.

use crate::inspect;
use farside_core::api::Outstanding;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll};

/// A get that [`Scope::get_with_request`](crate::Scope::get_with_request) has started. It holds the get's buffer until the data is there.
///
/// If the request is dropped, the end of the scope waits instead. It is also a [`Future`], in the same way as a [`Request`](crate::Request).
pub struct GetRequest<'scope, T> {
    /// The network may be writing here, so this is not a reference. It is `None` once a poll has returned it.
    dest: Option<NonNull<[T]>>,
    outstanding: Option<Box<dyn Outstanding>>,
    scope: PhantomData<&'scope mut [T]>,
}

impl<'scope, T> GetRequest<'scope, T> {
    /// # Safety
    /// `dest` is borrowed exclusively for `'scope`, and nothing but the `outstanding` operations uses it.
    pub(crate) unsafe fn new(
        dest: NonNull<[T]>,
        outstanding: Option<Box<dyn Outstanding>>,
    ) -> Self {
        Self { dest: Some(dest), outstanding, scope: PhantomData }
    }

    /// Waits for the data, and gives the buffer back.
    #[track_caller]
    pub fn wait(mut self) -> &'scope mut [T] {
        self.finish()
    }

    #[track_caller]
    fn finish(&mut self) -> &'scope mut [T] {
        let _call = inspect::enter("GetRequest::wait");
        if let Some(outstanding) = self.outstanding.take() {
            outstanding.wait();
        }
        // SAFETY: the promise of `new`'s caller. The get is over, and the buffer is given out only once.
        unsafe { self.dest.take().expect("the request has been awaited already").as_mut() }
    }

    /// Makes progress without blocking, and returns whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> bool {
        self.outstanding.as_ref().is_none_or(|outstanding| outstanding.test())
    }
}

impl<'scope, T> Future for GetRequest<'scope, T> {
    type Output = &'scope mut [T];

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.test() {
            return Poll::Ready(self.get_mut().finish());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<T> fmt::Debug for GetRequest<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GetRequest").finish_non_exhaustive()
    }
}
