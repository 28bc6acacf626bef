//! Works out which call ended each wait: a write to the awaited word, or the last PE's entry to a
//! collective.

use super::recording::TracedCall;
use farside_core::api::trace_log::{ByteRange, Event, NO_PE, NO_THRESHOLD};
use std::collections::{BTreeMap, HashMap};

/// For a wait on a large array, only this many of its written words are searched.
const MAX_WORDS_SEARCHED: usize = 1024;

/// The call at index `waker` ended the wait of the call at index `waiter`.
pub struct Cause {
    pub waker: usize,
    pub waiter: usize,
    /// Whether the waker wrote an awaited word. Otherwise it was the last to enter a collective
    /// call.
    pub is_write: bool,
}

/// The calls that wrote one word, in order. The first `used` of them have already ended a wait or
/// been skipped.
#[derive(Default)]
struct Writes {
    calls: Vec<usize>,
    used: usize,
}

impl Writes {
    /// The position in `self.calls` of the write that ended `wait`.
    fn ending(&self, wait: &Event, calls: &[TracedCall]) -> Option<usize> {
        let write = |position: usize| &calls[self.calls[position]].event;
        let started = self.calls.partition_point(|&call| calls[call].event.start < wait.end);
        let mut position = started.checked_sub(1).filter(|&last| last >= self.used)?;
        if wait.surplus == NO_THRESHOLD {
            return Some(if wait.blocked > 0 { position } else { self.used });
        }
        // Step back over the latest writes for as long as the word would have reached the threshold
        // without them.
        let mut surplus = wait.surplus;
        while position > self.used {
            let Event { added, stored, .. } = *write(position);
            let rise =
                if added > 0 { added } else { stored.wrapping_sub(write(position - 1).stored) };
            if !(1..=surplus).contains(&rise) {
                break;
            }
            (surplus, position) = (surplus - rise, position - 1);
        }
        Some(position)
    }
}

/// Finds the cause of every wait that has one. `calls` must be sorted by start time.
pub fn find(calls: &[TracedCall]) -> Vec<Cause> {
    let (mut words, mut last_to_enter) = (BTreeMap::<_, Writes>::new(), HashMap::new());
    for (index, TracedCall { event, .. }) in calls.iter().enumerate() {
        if event.wrote.pe != NO_PE {
            words.entry((event.wrote.pe, event.wrote.offset)).or_default().calls.push(index);
        }
        last_to_enter.insert(event.collective, index);
    }
    let mut causes = Vec::new();
    for (waiter, TracedCall { event, .. }) in
        calls.iter().enumerate().filter(|(_, call)| call.event.end != 0)
    {
        if event.collective != 0 {
            let waker = last_to_enter[&event.collective];
            causes.extend(
                (waker != waiter && calls[waker].event.start <= event.end).then_some(Cause {
                    waker,
                    waiter,
                    is_write: false,
                }),
            );
        }

        let mut best = None;
        for ByteRange { pe, offset, len } in event.saw.into_iter().filter(|words| words.pe != NO_PE)
        {
            for (&word, writes) in words
                .range((pe, offset)..(pe, offset.saturating_add(len.into())))
                .take(MAX_WORDS_SEARCHED)
            {
                if let Some(position) =
                    writes.ending(event, calls).filter(|&position| writes.calls[position] != waiter)
                {
                    best = best.max(Some((writes.calls[position], word, position)));
                }
            }
        }
        if let Some((waker, word, position)) = best {
            words.entry(word).or_default().used = position + 1;
            causes.push(Cause { waker, waiter, is_write: true });
        }
    }
    causes
}
