//! Matching the messages of collective calls: those that have come over the network wait here until
//! their call reads them.

use super::wire::{Envelope, append};
use crate::kernel::bytes::{Bytes, Read};
use crate::pe::Pe;
use std::collections::{HashMap, VecDeque};

/// How many closed sequences a PE remembers, so that it can tell members that still wait for it.
const REMEMBERED: usize = 1 << 14;

enum Content {
    /// It is not whole while it `continues`.
    Data {
        channel: u8,
        data: Vec<u8>,
        continues: bool,
    },
    Probe,
    Closed {
        is_retired: bool,
    },
}

struct CollectiveMessage {
    from: Pe,
    base: u64,
    tag: u64,
    content: Content,
}

/// Why a message will not come.
pub enum Mismatch {
    /// That PE is at the same position in the sequence, but in a call with this other tag.
    Differs(Pe, u64),
    /// The sender has closed the sequence, so it will send no more.
    Closed {
        /// Whether it has destroyed the team. Otherwise one of its calls has failed.
        is_retired: bool,
    },
}

/// For each sequence, the messages in order of arrival. A sequence need not exist yet on this PE.
#[derive(Default)]
pub struct MessageQueues {
    sequences: HashMap<u64, VecDeque<CollectiveMessage>>,
    closed: HashMap<u64, bool>,
    closing_order: VecDeque<u64>,
}

impl MessageQueues {
    fn add(&mut self, from: Pe, Envelope { sequence, base, tag }: Envelope, content: Content) {
        if !self.closed.contains_key(&sequence) {
            let messages = self.sequences.entry(sequence).or_default();
            // A probe or a notice of closing replaces the last such note from the same sender.
            let is_note = |content: &Content| !matches!(content, Content::Data { .. });
            if is_note(&content) {
                messages.retain(|old| !(is_note(&old.content) && old.from == from));
            }
            messages.push_back(CollectiveMessage { from, base, tag, content });
        }
    }

    /// Adds a message, or the next piece of one.
    pub fn add_data(
        &mut self,
        from: Pe,
        (envelope, channel): (Envelope, u8),
        piece: Bytes<Read>,
        continues: bool,
    ) {
        let mut messages = self.sequences.get_mut(&envelope.sequence).into_iter().flatten().rev();
        match messages.find(|message| message.from == from).map(|last| &mut last.content) {
            Some(Content::Data { data, continues: last_continues @ true, .. }) => {
                append(data, piece);
                *last_continues = continues;
            }
            _ => {
                let mut data = Vec::new();
                append(&mut data, piece);
                self.add(from, envelope, Content::Data { channel, data, continues });
            }
        }
    }

    /// Notes that a PE is waiting. If this PE has closed the sequence, it returns whether it did so by
    /// destroying the team.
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

    /// Takes the next message on the `wanted` channel, if it has come. An active set's calls are not `numbered`, so there a message
    /// with another tag is taken to belong to a later call, and is no mismatch.
    pub fn take(
        &mut self,
        from: Pe,
        mine: Envelope,
        wanted: Option<u8>,
        numbered: bool,
    ) -> Result<Option<Vec<u8>>, Mismatch> {
        let Some(messages) = self.sequences.get_mut(&mine.sequence) else { return Ok(None) };
        let is_it = |message: &CollectiveMessage| {
            matches!(message.content, Content::Data { channel, continues: false, .. } if Some(channel) == wanted)
                && (message.from, message.base, message.tag) == (from, mine.base, mine.tag)
        };
        if let Some(index) = messages.iter().position(is_it)
            && let Some(CollectiveMessage { content: Content::Data { data, .. }, .. }) =
                messages.remove(index)
        {
            if !numbered && messages.is_empty() {
                self.sequences.remove(&mine.sequence);
            }
            return Ok(Some(data));
        }
        messages.retain(|message| !numbered || message.base >= mine.base);
        messages.iter().filter(|_| numbered).try_for_each(|message| match message.content {
            Content::Closed { is_retired } if message.from == from => {
                Err(Mismatch::Closed { is_retired })
            }
            _ if message.base == mine.base && message.tag != mine.tag => {
                Err(Mismatch::Differs(message.from, message.tag))
            }
            _ => Ok(()),
        })?;
        Ok(None)
    }

    /// Drops a sequence's messages, those that have come and those that will.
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
