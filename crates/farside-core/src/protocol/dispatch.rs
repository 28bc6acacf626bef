//! What a worker does with a batch that has arrived: it performs the operations, replies, and passes each other record to its owner.

use super::connection::OnReply;
use super::inbound::{self, Effect};
use super::peers::JobPhase;
use super::revocation::Revoked;
use super::wire::{HEADER, Header, Reader, Record};
use super::worker::{CONTROL, ReplyPath, WorkerState};
use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::regions::RegionId;
use crate::pe::Pe;
use std::collections::BTreeMap;
use std::ops::Range;

impl WorkerState {
    pub fn receive(&mut self, batch: Vec<u8>) -> Result<()> {
        // It may be meant for an earlier job that had this address.
        let is_ours = |header: &Header| {
            header.job == self.common.cluster.job
                && (header.origin as usize) < self.common.locality.world().size()
        };
        let Some(header) = Reader(&batch).header().filter(is_ours) else { return Ok(()) };
        let origin = Pe(header.origin as usize);
        self.peers.hear(origin);
        self.termination.introduce(origin);
        // A private worker serves no region, and so touches nothing that other threads use.
        let regions = (!self.is_private()).then(|| self.common.regions.clone());
        let (rows, no_rows) = (regions.as_ref().map(|regions| regions.read()), BTreeMap::new());
        for batch in self.sequencer.arrive(header, batch) {
            let mut failure = None;
            inbound::perform(&batch[HEADER..], rows.as_deref().unwrap_or(&no_rows), |effect| {
                self.take_effect(origin, header.stream, effect).map_err(|e| failure = Some(e)).ok()
            })
            .ok_or_else(|| failure.unwrap_or(Error::Malformed(origin)))?;
        }
        Ok(())
    }

    /// Sends a record to the worker that has this stream of `origin`.
    fn respond(&mut self, origin: Pe, stream: u16, record: Record) -> Result<()> {
        let index = match self.reply_paths.get_mut(&(origin, stream)) {
            None => self.connection(CONTROL, origin)?,
            Some(ReplyPath::Connection(index)) => *index,
            Some(ReplyPath::Address(address)) => {
                let address = std::mem::take(address);
                let endpoint = self.connect(origin, &address)?;
                let index = self.add_connection(origin, endpoint, CONTROL);
                self.reply_paths.insert((origin, stream), ReplyPath::Connection(index));
                index
            }
        };
        self.append(index, record);
        if self.peers.phase == JobPhase::Leaving {
            self.last_messages.add(self.connections[index].endpoint);
        }
        Ok(())
    }

    fn take_effect(&mut self, origin: Pe, stream: u16, effect: Effect) -> Result<()> {
        match effect {
            Effect::Reply(data) => self.respond(origin, stream, Record::Reply { stream, data })?,
            Effect::Refuse { owner } => self.respond(origin, stream, Record::Refused { owner })?,
            Effect::ReplyWithKey(id, region, at) => {
                let reply = self.registrations.describe(
                    &mut *self.back_end.worker,
                    (id, region),
                    (origin, at),
                );
                self.respond(origin, stream, Record::Reply { stream, data: Bytes::of(&reply) })?;
            }
            Effect::Other(Record::Reply { stream, data }) => {
                self.take_reply(origin, stream, data)?
            }
            Effect::Other(Record::Refused { owner }) => self.common.refusals.note(owner, origin),
            Effect::Other(Record::ReplyTo { address }) => {
                self.reply_paths.insert((origin, stream), ReplyPath::Address(address.into()));
            }
            Effect::Other(Record::Collective { envelope, channel, continues, data }) => {
                self.messages.add_data(origin, (envelope, channel), data, continues);
            }
            Effect::Other(Record::Probe { envelope }) => {
                if let Some(is_retired) = self.messages.probe(origin, envelope) {
                    let closed = Record::Closed { sequence: envelope.sequence, is_retired };
                    self.send_control(origin, closed)?;
                }
            }
            Effect::Other(Record::Closed { sequence, is_retired }) => {
                self.messages.peer_has_closed(origin, sequence, is_retired);
            }
            Effect::Other(Record::Revoke { region, start, end }) => {
                self.give_up_keys(origin, region, start..end)
            }
            Effect::Other(Record::Revoked) => self.revocations.hear(origin),
            Effect::Other(Record::End) => self.is_job_ended = true,
            Effect::Other(Record::Notice(notice)) => self.termination.hear(origin, notice),
            Effect::Other(_) => return Err(Error::Malformed(origin)),
        }
        Ok(())
    }

    /// Stops using the keys of these offsets of a region of `owner`.
    fn give_up_keys(&mut self, owner: Pe, region: RegionId, offsets: Range<u64>) {
        let mut revoked = Revoked { owner, keys: Vec::new(), goals: Vec::new() };
        for stream in 0..self.streams.len() {
            let Some(index) = self.find(stream, owner) else { continue };
            let connection = &mut self.connections[index];
            let [start, end] = [offsets.start, offsets.end.max(offsets.start)]
                .map(|at| (region, connection.endpoint, at));
            revoked.keys.extend(self.keys.extract(start..end, &|_| true));
            revoked.goals.push((index, connection.rma.close()));
        }
        self.revocations.unanswered.push(revoked);
    }

    fn take_reply(&mut self, from: Pe, stream: u16, data: Bytes<Read>) -> Result<()> {
        let index = self.find(stream.wrapping_sub(self.first_stream).into(), from);
        let connection = &mut self.connections[index.ok_or(Error::Malformed(from))?];
        let is_valid = match connection.take_reply() {
            Some(OnReply::Fill(dest)) if dest.len() == data.len() => {
                dest.copy_from(data);
                true
            }
            // The request was refused.
            Some(OnReply::Fill(_)) => data.is_empty(),
            Some(OnReply::LearnKey(region, at)) => {
                let mut reply = vec![0; data.len()];
                Bytes::of_mut(&mut reply).copy_from(data);
                self.keys.learn(
                    &mut *self.back_end.worker,
                    (region, connection.endpoint, at),
                    &reply,
                )?
            }
            None => false,
        };
        if is_valid { Ok(()) } else { Err(Error::Malformed(from)) }
    }
}
