//! The operations of the simulated back end.

use super::{EndpointEnd, POLL, Process, Registered, Simulated, World};
use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::transport::{
    Endpoint, LocalKey, PutCompletion, Reach, Registration, RemoteAddress, RemoteKey, Ticket,
    Worker, WorkerEvent,
};
use std::time::Duration;

/// How long one of several NICs takes to write what it has acknowledged.
const WRITE_DELAY: Duration = Duration::from_millis(1);

pub struct SimulatedWorker {
    pub transport: Simulated,
    pub id: usize,
}

/// An operation that has just been started.
#[derive(Clone, Copy)]
struct Started {
    from: usize,
    to: usize,
    ticket: Ticket,
    len: usize,
    /// When the network gets to it.
    begins: Duration,
}

impl Started {
    /// Counts it as no longer on its way, and returns whether its origin is still there.
    fn retire(self, world: &mut World) -> bool {
        world.process(self.from).traffic.bytes_in_flight -= self.len;
        !world.process(self.from).has_ended
    }
}

fn copy_of(bytes: Bytes<Read>) -> Vec<u8> {
    let mut copy = vec![0; bytes.len()];
    Bytes::of_mut(&mut copy).copy_from(bytes);
    copy
}

fn number_in(bytes: &[u8]) -> usize {
    usize::from_le_bytes(*bytes.first_chunk().expect("it is a whole address or key"))
}

impl SimulatedWorker {
    fn start(&self, world: &mut World, endpoint: Endpoint, len: usize) -> Started {
        let (to, ticket) =
            (world.workers[self.id].endpoints[endpoint.0].to, Ticket(world.next_serial()));
        world.workers[self.id].outstanding.insert(ticket);
        let Process { traffic, next_poll, .. } = world.process(self.id);
        *next_poll = POLL.start;
        traffic.bytes_in_flight += len;
        traffic.most_bytes_in_flight = traffic.most_bytes_in_flight.max(traffic.bytes_in_flight);
        let earliest = world.now.max(world.process(to).nic_stopped_until);
        Started { from: self.id, to, ticket, len, begins: world.after(earliest) }
    }

    /// Starts a put or a get, and checks what RDMA providers require of it.
    fn start_rma(
        &self,
        world: &mut World,
        endpoint: Endpoint,
        local: Bytes<Read>,
        key: Option<LocalKey>,
    ) -> Started {
        let started = self.start(world, endpoint, local.len());
        assert!(
            world.workers[started.to].endpoints.iter().any(|end| end.to == self.id),
            "the target does not know us"
        );
        if world.fabric.abilities.is_rdma {
            let Registered { worker, addresses, .. } =
                &world.registered[&key.expect("the buffer is registered").0];
            let start = local.start().addr();
            assert!(
                *worker == self.id
                    && addresses.start <= start
                    && start + local.len() <= addresses.end
            );
        }
        started
    }
}

impl Worker for SimulatedWorker {
    fn address(&mut self) -> Result<Vec<u8>> {
        Ok(Simulated::address_of(self.id))
    }

    unsafe fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let (mut world, to) = (self.transport.world(), number_in(address));
        let endpoint = world.workers[self.id].endpoints.len();
        world.workers[self.id].endpoints.push(EndpointEnd { to, ..EndpointEnd::default() });
        world.process(self.id).traffic.endpoints += 1;
        if world.process(to).has_ended {
            world.report_loss(self.id, endpoint);
        }
        Ok(Endpoint(endpoint))
    }

    unsafe fn register(&mut self, bytes: Bytes<Write>, reach: Reach) -> Result<Registration> {
        let (mut world, start) = (self.transport.world(), bytes.start().expose_provenance());
        let (handle, fabric, addresses) =
            (world.next_serial() as usize, world.fabric, start..start + bytes.len());
        let base = if fabric.counts_from_zero { 0 } else { start as u64 };
        if reach == Reach::Remote {
            let traffic = &mut world.process(self.id).traffic;
            if traffic.pinned + bytes.len() > fabric.pin_limit {
                return Err(Error::Transport {
                    library: "the simulation",
                    action: "register memory",
                    cause: "no room".into(),
                });
            }
            traffic.registrations += 1;
            traffic.pinned += bytes.len();
        }
        let registered = Registered {
            worker: self.id,
            addresses: addresses.clone(),
            base: (reach == Reach::Remote).then_some(base),
        };
        world.registered.insert(handle, registered);
        Ok(Registration {
            packed_key: handle.to_le_bytes().into(),
            base,
            local_key: LocalKey(handle),
            addresses,
        })
    }

    unsafe fn deregister(&mut self, registration: Registration) {
        let mut world = self.transport.world();
        let registered =
            world.registered.remove(&registration.local_key.0).expect("it is registered");
        if registered.base.is_some() {
            let traffic = &mut world.process(self.id).traffic;
            traffic.registrations -= 1;
            traffic.pinned -= registered.addresses.len();
        }
    }

    unsafe fn send(&mut self, to: Endpoint, message: &[u8]) -> Result<Ticket> {
        let world = &mut *self.transport.world();
        let send = self.start(world, to, message.len());
        assert!(message.len() <= world.fabric.abilities.max_message);
        world.process(self.id).traffic.messages += 1;
        world.workers[self.id].endpoints[to.0].messages += 1;
        let deliver = move |world: &mut World, message| {
            let arrival = world.after(world.now);
            world.at(arrival, move |world| {
                world.workers[send.from].endpoints[to.0].messages -= 1;
                if send.retire(world) || world.random.bool() {
                    world.workers[send.to].inbox.push(WorkerEvent::Message(message));
                    world.wake(send.to);
                }
            });
        };
        // A real network copies a message at once only while it has room.
        let stopped_until = world.process(send.to).nic_stopped_until;
        if stopped_until <= world.now
            && world.process(self.id).traffic.bytes_in_flight < 64 << 10
            && world.random.bool()
        {
            world.workers[self.id].outstanding.remove(&send.ticket);
            let message = message.into();
            // As with a short write to a socket, the rest may leave only when this very worker is polled.
            if world.random.bool() {
                deliver(world, message);
            } else {
                world.workers[self.id]
                    .deferred
                    .push(Box::new(move |world| deliver(world, message)));
            }
            return Ok(Ticket::COMPLETE);
        }
        // SAFETY: the caller's promise covers the time until the completion below.
        let message = unsafe { Bytes::of(message).unbound() };
        world.at(send.begins, move |world| {
            if !world.process(send.from).has_ended {
                deliver(world, copy_of(message));
                world.complete(send.from, send.ticket);
            }
        });
        Ok(send.ticket)
    }

    unsafe fn put(
        &mut self,
        (to, remote): (Endpoint, RemoteAddress),
        source: Bytes<Read>,
        key: Option<LocalKey>,
    ) -> Result<Ticket> {
        let world = &mut *self.transport.world();
        let put = self.start_rma(world, to, source, key);
        world.process(self.id).traffic.puts += 1;
        let tail_arrives = world.after(put.begins);
        let head_arrives = world.after(tail_arrives);
        let last = &mut world.workers[self.id].endpoints[to.0].last_put;
        *last = head_arrives.max(*last);
        let completion = world.fabric.abilities.put_completion;
        // SAFETY: as in `send`.
        let source = unsafe { source.unbound() };
        world.at(put.begins, move |world| {
            if world.process(put.from).has_ended {
                return;
            }
            // No network tears a word.
            let mut head = copy_of(source);
            let tail = head.split_off(put.len / 16 * 8);
            for (time, skip, piece) in [(tail_arrives, head.len(), tail), (head_arrives, 0, head)] {
                world.at(time, move |world| {
                    world.workers[put.from].endpoints[to.0]
                        .unwritten
                        .push((remote.plus(skip as u64), piece));
                    if completion == PutCompletion::FlushAndGet {
                        world.at(world.now + WRITE_DELAY, move |world| {
                            world.write_out(put.from, to)
                        });
                    } else {
                        world.write_out(put.from, to);
                    }
                });
            }
            world.at(head_arrives, move |world| _ = put.retire(world));
            let completes =
                if completion == PutCompletion::Arrived { head_arrives } else { world.now };
            world.at(completes, move |world| world.complete(put.from, put.ticket));
        });
        Ok(put.ticket)
    }

    unsafe fn get(
        &mut self,
        (from, remote): (Endpoint, RemoteAddress),
        dest: Bytes<Write>,
        key: Option<LocalKey>,
    ) -> Result<Ticket> {
        let world = &mut *self.transport.world();
        let get = self.start_rma(world, from, dest.readable(), key);
        world.process(self.id).traffic.gets += 1;
        // SAFETY: as in `send`.
        let dest = unsafe { dest.unbound() };
        world.at(get.begins, move |world| {
            world.write_out(get.from, from);
            let Some(source) = world.remote(get.to, remote, get.len) else { return };
            let (data, arrival) = (copy_of(source.readable()), world.after(world.now));
            world.at(arrival, move |world| {
                if get.retire(world) {
                    dest.copy_from(Bytes::of(&data));
                    world.complete(get.from, get.ticket);
                }
            });
        });
        Ok(get.ticket)
    }

    fn flush(&mut self, endpoint: Endpoint) -> Result<Ticket> {
        fn finish(world: &mut World, flush: Started, endpoint: Endpoint) {
            if world.process(flush.to).has_ended || world.process(flush.from).has_ended {
            } else if world.workers[flush.from].endpoints[endpoint.0].messages == 0 {
                world.complete(flush.from, flush.ticket);
            } else {
                let again = world.after(world.now);
                world.at(again, move |world| finish(world, flush, endpoint));
            }
        }
        let world = &mut *self.transport.world();
        let flush = self.start(world, endpoint, 0);
        let time =
            world.after(flush.begins.max(world.workers[self.id].endpoints[endpoint.0].last_put));
        world.at(time, move |world| finish(world, flush, endpoint));
        Ok(flush.ticket)
    }

    fn test(&mut self, ticket: Ticket) -> Result<bool> {
        Ok(!self.transport.world().workers[self.id].outstanding.contains(&ticket))
    }

    unsafe fn unpack_key(&mut self, _: Endpoint, packed: &[u8]) -> Result<RemoteKey> {
        self.transport.world().process(self.id).traffic.keys += 1;
        Ok(RemoteKey(number_in(packed)))
    }

    unsafe fn release_key(&mut self, _: RemoteKey) {
        self.transport.world().process(self.id).traffic.keys -= 1;
    }

    fn progress(&mut self, events: &mut Vec<WorkerEvent>) -> Result<bool> {
        let mut world = self.transport.world();
        std::mem::take(&mut world.workers[self.id].deferred)
            .into_iter()
            .for_each(|action| action(&mut world));
        drop(world);
        events.append(&mut self.transport.poll().workers[self.id].inbox);
        Ok(!events.is_empty())
    }
}
