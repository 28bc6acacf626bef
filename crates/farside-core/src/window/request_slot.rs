//! The request slot: where a PE's agent takes requests from the node, one at a time. It is in the pool.
//!
//! Invariant: the state goes from free to taken and asked by one client, to answered by the agent, and
//! back to free by that client, which may also take back what is only asked.
//! The buffer belongs to whoever makes the next move.

use super::control::pause;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::progress::waiter::{Awaited, Wait};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

const FREE: u64 = 0;
const TAKEN: u64 = 1;
const ASKED: u64 = 2;
const SERVING: u64 = 3;
const ANSWERED: u64 = 4;
const REFUSED: u64 = 5;

/// The bytes before the buffer.
const HEAD: usize = 128;

#[derive(Clone, Copy)]
pub struct RequestSlot(pub Bytes<'static, Write>);

impl RequestSlot {
    /// The bytes in one, which hold the longest request.
    pub const LEN: usize = 64 << 10;

    /// The state, and the bytes in the buffer.
    fn words(self) -> (&'static AtomicU64, &'static AtomicU64) {
        let words = self.0.part(0, 16).words();
        (&words[0], &words[1])
    }

    /// How many of its PE's threads are waiting, and answer it meanwhile. It is only a hint.
    pub fn attendants(self) -> &'static AtomicU64 {
        &self.0.part(16, 8).words()[0]
    }

    // Each acquiring access below pairs with the release of the move before.

    fn take(self) -> bool {
        self.words().0.compare_exchange(FREE, TAKEN, Acquire, Relaxed).is_ok()
    }

    fn submit(self, (head, data): (&[u8], Bytes<Read>)) {
        let (state, len) = self.words();
        self.0.part(HEAD, head.len()).copy_from(Bytes::of(head));
        self.0.part(HEAD + head.len(), data.len()).copy_from(data);
        len.store((head.len() + data.len()) as u64, Relaxed);
        state.store(ASKED, Release);
    }

    fn is_answered(self) -> bool {
        self.words().0.load(Acquire) >= ANSWERED
    }

    fn collect(self, answer: Option<Bytes<Write>>) -> bool {
        let state = self.words().0;
        let is_done = state.load(Relaxed) == ANSWERED;
        answer
            .into_iter()
            .filter(|_| is_done)
            .for_each(|answer| answer.copy_from(self.0.part(HEAD, answer.len())));
        state.store(FREE, Release);
        is_done
    }

    /// Returns whether the request was done. `ring` wakes the request slot's agent.
    pub fn ask(
        self,
        waiter: &impl Wait,
        ring: impl Fn(),
        request: (&[u8], Bytes<Read>),
        answer: Option<Bytes<Write>>,
    ) -> Result<bool> {
        waiter.until(Awaited::Anyone, || self.take())?;
        self.submit(request);
        ring();
        waiter.until(Awaited::Anyone, || self.is_answered()).map(|()| self.collect(answer))
    }

    /// The same, but it is not done if the request slot is busy, or if nobody begins on it within `patience`.
    pub fn offer(
        self,
        patience: Duration,
        ring: impl Fn(),
        request: (&[u8], Bytes<Read>),
        answer: Option<Bytes<Write>>,
    ) -> bool {
        if !self.take() {
            return false;
        }
        self.submit(request);
        ring();
        let (state, start, mut tries) = (self.words().0, Instant::now(), 0);
        while !self.is_answered() {
            if start.elapsed() > patience
                && state.compare_exchange(ASKED, FREE, Release, Relaxed).is_ok()
            {
                return false;
            }
            pause(&mut tries);
        }
        self.collect(answer)
    }

    pub fn is_asked(self) -> bool {
        self.words().0.load(Relaxed) == ASKED
    }

    /// Answers the request, if there is one. `serve` returns whether it has done it.
    pub fn answer(self, serve: impl FnOnce(&[u8], &mut Vec<u8>) -> bool) -> bool {
        let (state, len) = self.words();
        if !self.is_asked() || state.compare_exchange(ASKED, SERVING, Acquire, Relaxed).is_err() {
            return false;
        }
        let (mut request, mut answer) = (vec![0; len.load(Relaxed) as usize], Vec::new());
        Bytes::of_mut(&mut request).copy_from(self.0.part(HEAD, len.load(Relaxed) as usize));
        let is_done = serve(&request, &mut answer);
        self.0.part(HEAD, answer.len()).copy_from(Bytes::of(&answer));
        state.store(if is_done { ANSWERED } else { REFUSED }, Release);
        true
    }
}
