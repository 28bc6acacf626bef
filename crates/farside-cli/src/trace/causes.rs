//! Which call ended each wait.

use super::recording::Call;
use farside_core::api::trace_log::{Event, NO_THRESHOLD, NOBODY, Words};
use std::collections::{BTreeMap, HashMap};

/// Of a wait on a longer array, only this many written words are searched.
const SEARCHED: usize = 1024;

/// The call at index `by` ended the one at index `of`.
pub struct Cause {
    pub by: usize,
    pub of: usize,
    /// Whether it did so by a write, and not by being the last to enter a collective call.
    pub is_write: bool,
}

/// The calls that wrote one word, in order, and how many of them have ended a wait or been passed over.
#[derive(Default)]
struct Writes {
    calls: Vec<usize>,
    used: usize,
}

impl Writes {
    /// The place of the one that ended `wait`.
    fn ending(&self, wait: &Event, calls: &[Call]) -> Option<usize> {
        let write = |place: usize| &calls[self.calls[place]].event;
        let come = self.calls.partition_point(|&call| calls[call].event.start < wait.end);
        let mut place = come.checked_sub(1).filter(|&last| last >= self.used)?;
        if wait.surplus == NO_THRESHOLD {
            return Some(if wait.blocked > 0 { place } else { self.used });
        }
        // Takes back the latest writes, for as long as the word stays at the threshold without them.
        let mut surplus = wait.surplus;
        while place > self.used {
            let Event { added, stored, .. } = *write(place);
            let rise = if added > 0 { added } else { stored.wrapping_sub(write(place - 1).stored) };
            if !(1..=surplus).contains(&rise) {
                break;
            }
            (surplus, place) = (surplus - rise, place - 1);
        }
        Some(place)
    }
}

/// `calls` are in the order of their starts.
pub fn find(calls: &[Call]) -> Vec<Cause> {
    let (mut words, mut last_to_enter) = (BTreeMap::<_, Writes>::new(), HashMap::new());
    for (index, Call { event, .. }) in calls.iter().enumerate() {
        if event.wrote.pe != NOBODY {
            words.entry((event.wrote.pe, event.wrote.offset)).or_default().calls.push(index);
        }
        last_to_enter.insert(event.collective, index);
    }
    let mut causes = Vec::new();
    for (of, Call { event, .. }) in calls.iter().enumerate().filter(|(_, call)| call.event.end != 0)
    {
        if event.collective != 0 {
            let by = last_to_enter[&event.collective];
            causes.extend((by != of && calls[by].event.start <= event.end).then_some(Cause {
                by,
                of,
                is_write: false,
            }));
        }

        let mut best = None;
        for Words { pe, offset, len } in event.saw.into_iter().filter(|words| words.pe != NOBODY) {
            for (&word, writes) in
                words.range((pe, offset)..(pe, offset.saturating_add(len.into()))).take(SEARCHED)
            {
                if let Some(place) =
                    writes.ending(event, calls).filter(|&place| writes.calls[place] != of)
                {
                    best = best.max(Some((writes.calls[place], word, place)));
                }
            }
        }
        if let Some((by, word, place)) = best {
            words.entry(word).or_default().used = place + 1;
            causes.push(Cause { by, of, is_write: true });
        }
    }
    causes
}
