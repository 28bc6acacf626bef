//! The tests that every back end must pass. Add a new back end to the list at the end.

use super::ofi::Ofi;
use super::simulated::{Fabric, Simulation};
use super::ucx::Ucx;
use super::{
    Endpoint, LocalKey, PutCompletion, Reach, RemoteAddress, Ticket, Transport, Worker, WorkerEvent,
};
use crate::bootstrap::JobShape;
use crate::kernel::bytes::Bytes;
use crate::pe::{Locality, Pe};
use nix::poll::{PollFd, PollFlags, poll};
use std::time::Duration;

/// Two workers of one transport. The first has an endpoint to the second.
struct Pair<'a> {
    transport: &'a dyn Transport,
    workers: [Box<dyn Worker>; 2],
    endpoint: Endpoint,
    received: [Vec<Vec<u8>>; 2],
}

impl<'a> Pair<'a> {
    fn new(transport: &'a dyn Transport) -> Self {
        let mut workers = [(); 2].map(|()| transport.new_worker().unwrap());
        let mut address = workers[1].address().unwrap();
        address.extend([0; 7]);
        // SAFETY: it is that worker's address, with zeros appended.
        let endpoint = unsafe { workers[0].connect(&address) }.unwrap();
        let address = workers[0].address().unwrap();
        // SAFETY: it is the other worker's address.
        unsafe { workers[1].connect(&address) }.unwrap();
        Self { transport, workers, endpoint, received: Default::default() }
    }

    fn poll_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.transport.now() + Duration::from_secs(60);
        while !is_done(self) {
            assert!(self.transport.now() < deadline, "the back end has hung");
            for (worker, received) in self.workers.iter_mut().zip(&mut self.received) {
                let mut events = Vec::new();
                worker.progress(&mut events).unwrap();
                received.extend(events.into_iter().map(|event| match event {
                    WorkerEvent::Message(message) => message,
                    WorkerEvent::Lost(_, cause) => panic!("an endpoint has failed: {cause}"),
                }));
            }
        }
    }

    fn complete(&mut self, ticket: Ticket) {
        self.poll_until(|pair| pair.workers[0].test(ticket).unwrap());
    }

    fn send(&mut self, message: &[u8]) {
        // SAFETY: the message is borrowed until the send is complete.
        let ticket = unsafe { self.workers[0].send(self.endpoint, message) }.unwrap();
        self.complete(ticket);
    }

    /// Runs `work` with `memory` registered on the second worker, and `local` on the first.
    fn with_registered(
        &mut self,
        [memory, local]: [&mut [u8]; 2],
        work: impl FnOnce(&mut Self, RemoteAddress, &mut [u8], LocalKey),
    ) {
        // SAFETY: the memory is borrowed until it is deregistered, and `work` completes what it starts.
        unsafe {
            let remote = self.workers[1].register(Bytes::of_mut(memory), Reach::Remote).unwrap();
            let own = self.workers[0].register(Bytes::of_mut(local), Reach::Local).unwrap();
            let key = self.workers[0].unpack_key(self.endpoint, &remote.packed_key).unwrap();
            work(self, RemoteAddress { address: remote.base, key }, local, own.local_key);
            self.workers[0].release_key(key);
            self.workers[0].deregister(own);
            self.workers[1].deregister(remote);
        }
    }
}

fn pattern(len: usize, salt: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 31 + index / 251 + salt) as u8).collect()
}

fn its_abilities_suit_the_protocol(transport: &dyn Transport) {
    let abilities = transport.abilities();
    assert!((8..=32 << 10).contains(&abilities.eager_limit) && abilities.batch_size > 0);
    assert!(abilities.max_message >= 1 << 10);
}

fn each_message_arrives_once_and_whole(transport: &dyn Transport) {
    let mut pair = Pair::new(transport);
    // The longest is a full batch and one more record of the greatest length.
    let longest = transport.abilities().batch_size + (64 << 10);
    let lens = (1..200)
        .chain([4095, 8192, 65_536, longest].map(|len| len.min(transport.abilities().max_message)));
    let mut sent: Vec<_> = lens.map(|len| pattern(len, len)).collect();
    // SAFETY: the messages stay as they are until the end of the test.
    let send = |message: &Vec<u8>| unsafe { pair.workers[0].send(pair.endpoint, message) }.unwrap();
    let tickets: Vec<_> = sent.iter().map(send).collect();
    tickets.into_iter().for_each(|ticket| pair.complete(ticket));
    pair.poll_until(|pair| pair.received[1].len() >= sent.len());
    pair.received[1].sort();
    sent.sort();
    assert!(pair.received[1] == sent && pair.received[0].is_empty());
}

fn a_complete_send_has_freed_its_buffer(transport: &dyn Transport) {
    let (mut pair, mut buffer) = (Pair::new(transport), vec![0; 8000]);
    for value in 1..=50 {
        buffer.fill(value);
        pair.send(&buffer);
    }
    buffer.fill(0);
    pair.poll_until(|pair| pair.received[1].len() == 50);
    pair.received[1].sort();
    assert!(pair.received[1].iter().zip(1..).all(|(message, value)| *message == [value; 8000]));
}

fn puts_have_arrived_when_the_back_end_says_so(transport: &dyn Transport) {
    const LEN: usize = 300_000;
    let (mut pair, mut memory) = (Pair::new(transport), vec![0; 4 * LEN + 2]);
    let mut sources = [1, 2, 3, 4].map(|salt| pattern(LEN, salt)).concat();
    let expected = [&[0][..], &sources, &[0]].concat();
    pair.with_registered([&mut memory, &mut sources], |pair, remote, sources, key| {
        for (index, source) in sources.chunks_mut(LEN).enumerate() {
            let to = (pair.endpoint, remote.plus(1 + (index * LEN) as u64));
            // SAFETY: the keys cover it, and the source is borrowed until the put is complete.
            let ticket = unsafe { pair.workers[0].put(to, Bytes::of(source), Some(key)) };
            pair.complete(ticket.unwrap());
            source.fill(0);
        }
        let completion = transport.abilities().put_completion;
        if completion != PutCompletion::Arrived {
            let ticket = pair.workers[0].flush(pair.endpoint).unwrap();
            pair.complete(ticket);
        }
        if completion == PutCompletion::FlushAndGet {
            // SAFETY: as above.
            let ticket = unsafe {
                pair.workers[0].get(
                    (pair.endpoint, remote),
                    Bytes::of_mut(&mut sources[..1]),
                    Some(key),
                )
            };
            pair.complete(ticket.unwrap());
        }
    });
    assert!(memory == expected);
}

fn a_complete_get_has_filled_its_buffer(transport: &dyn Transport) {
    let (mut pair, mut memory) = (Pair::new(transport), pattern(1 << 20, 5));
    let expected = memory.clone();
    pair.with_registered([&mut memory, &mut vec![0; 1 << 20]], |pair, remote, dest, key| {
        for (skip, len) in [(0, 1), (3, 8), (1000, 70_000), (0, 1 << 20)] {
            let from = (pair.endpoint, remote.plus(skip as u64));
            // SAFETY: the keys cover it, and the buffer is borrowed until the get is complete.
            let ticket =
                unsafe { pair.workers[0].get(from, Bytes::of_mut(&mut dest[..len]), Some(key)) };
            pair.complete(ticket.unwrap());
            assert!(dest[..len] == expected[skip..][..len]);
        }
    });
}

fn a_message_wakes_an_armed_worker(transport: &dyn Transport) {
    let mut pair = Pair::new(transport);
    let Some(descriptor) = pair.workers[1].descriptor().unwrap() else { return };
    pair.send(b"connected");
    pair.poll_until(|pair| pair.received[1].len() == 1 && pair.workers[1].arm());
    // SAFETY: the message is static.
    unsafe { pair.workers[0].send(pair.endpoint, b"wake up") }.unwrap();
    pair.workers[0].progress(&mut Vec::new()).unwrap();
    assert_eq!(poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], 60_000u16), Ok(1));
    pair.poll_until(|pair| pair.received[1].len() == 2);
}

fn two_virtual_nodes() -> JobShape {
    JobShape { locality: Locality::new(Pe(0), 0..1, 2), machine_pes: 2 }
}

fn on_ucx(test: fn(&dyn Transport)) {
    test(&Ucx::open(two_virtual_nodes(), true, 0).unwrap());
}

fn on_libfabric(test: fn(&dyn Transport)) {
    test(&Ofi::open(two_virtual_nodes(), true, &[]).unwrap());
}

fn on_the_simulation(test: fn(&dyn Transport)) {
    for seed in 0..10 {
        let ends = Simulation::run((seed, Fabric::for_seed(seed)), 1, |transport| test(&transport));
        assert!(ends[0].0.is_ok(), "it fails with seed {seed}");
    }
}

macro_rules! suite {
    ($($back_end:ident)*) => {
        $(mod $back_end {
            suite!(@tests $back_end:
                its_abilities_suit_the_protocol
                each_message_arrives_once_and_whole
                a_complete_send_has_freed_its_buffer
                puts_have_arrived_when_the_back_end_says_so
                a_complete_get_has_filled_its_buffer
                a_message_wakes_an_armed_worker
            );
        })*
    };
    (@tests $back_end:ident: $($test:ident)*) => {
        $(#[test]
        fn $test() {
            super::$back_end(super::$test);
        })*
    };
}

suite!(on_ucx on_libfabric on_the_simulation);
