//! The messages of collective calls that have come over the network and are not yet read.

use super::wire::Envelope;
use crate::kernel::bytes::{Bytes, Read};
use crate::pe::Pe;
use std::collections::{HashMap, VecDeque};

/// How many sequences that it has closed a PE remembers, to tell members that still wait for it.
const REMEMBERED: usize = 1 << 14;

enum Content {
    Post { round: u8, data: Vec<u8> },
    Probe,
    Closed { is_retired: bool },
}

struct Letter {
    from: Pe,
    base: u64,
    tag: u64,
    content: Content,
}

/// Why a message will not come.
pub enum Trouble {
    /// This PE is at the same place in the sequence, but in the call of this tag.
    Differs(Pe, u64),
    /// The sender has closed the sequence, by giving the team up or else by a failure.
    Closed {
        /// Which.
        is_retired: bool,
    },
}

/// For each sequence, the letters in order of arrival. A sequence need not exist yet on this PE.
#[derive(Default)]
pub struct Mailbox {
    sequences: HashMap<u64, VecDeque<Letter>>,
    closed: HashMap<u64, bool>,
    closing_order: VecDeque<u64>,
}

impl Mailbox {
    fn add(&mut self, from: Pe, Envelope { sequence, base, tag }: Envelope, content: Content) {
        if !self.closed.contains_key(&sequence) {
            let letters = self.sequences.entry(sequence).or_default();
            // A note replaces the sender's last one.
            let is_note = |content: &Content| !matches!(content, Content::Post { .. });
            letters.retain(|old| !(is_note(&content) && is_note(&old.content) && old.from == from));
            letters.push_back(Letter { from, base, tag, content });
        }
    }

    pub fn post(&mut self, from: Pe, envelope: Envelope, round: u8, bytes: Bytes<Read>) {
        let mut data = vec![0; bytes.len()];
        Bytes::of_mut(&mut data).copy_from(bytes);
        self.add(from, envelope, Content::Post { round, data });
    }

    /// Notes that a PE is waiting. If the sequence is closed here, it returns whether by retiring.
    pub fn probe(&mut self, from: Pe, envelope: Envelope) -> Option<bool> {
        self.add(from, envelope, Content::Probe);
        self.closed.get(&envelope.sequence).copied()
    }

    pub fn peer_has_closed(&mut self, from: Pe, sequence: u64, is_retired: bool) {
        self.add(
            from,
            Envelope { sequence, base: u64::MAX, tag: 0 },
            Content::Closed { is_retired },
        );
    }

    /// Takes a message, if it has come. Unless calls are `numbered`, a letter of another call is taken
    /// for one of a later call.
    pub fn take(
        &mut self,
        from: Pe,
        mine: Envelope,
        wanted: u8,
        numbered: bool,
    ) -> Result<Option<Vec<u8>>, Trouble> {
        let Some(letters) = self.sequences.get_mut(&mine.sequence) else { return Ok(None) };
        let is_it = |letter: &Letter| {
            matches!(letter.content, Content::Post { round, .. } if round == wanted)
                && (letter.from, letter.base, letter.tag) == (from, mine.base, mine.tag)
        };
        if let Some(index) = letters.iter().position(is_it)
            && let Some(Letter { content: Content::Post { data, .. }, .. }) = letters.remove(index)
        {
            if !numbered && letters.is_empty() {
                self.sequences.remove(&mine.sequence);
            }
            return Ok(Some(data));
        }
        letters.retain(|letter| letter.base >= mine.base);
        letters.iter().filter(|_| numbered).try_for_each(|letter| match letter.content {
            Content::Closed { is_retired } if letter.from == from => {
                Err(Trouble::Closed { is_retired })
            }
            _ if letter.base == mine.base && letter.tag != mine.tag => {
                Err(Trouble::Differs(letter.from, letter.tag))
            }
            _ => Ok(()),
        })?;
        Ok(None)
    }

    /// Drops a sequence's letters, now and from now on.
    pub fn close(&mut self, sequence: u64, is_retired: bool) {
        self.sequences.remove(&sequence);
        if self.closed.insert(sequence, is_retired).is_none() {
            self.closing_order.push_back(sequence);
        }
        if self.closing_order.len() > REMEMBERED {
            self.closing_order.pop_front().and_then(|oldest| self.closed.remove(&oldest));
        }
    }
}
