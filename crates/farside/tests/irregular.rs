//! Mailboxes, distributed arrays, and the atomics that irregular programs need.

use farside::{Distribution, ErrorKind, op, test};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

#[test]
fn slices_of_any_length_arrive_whole() {
    for pes in [1, 3] {
        test(pes, |job| {
            let items = |pe: usize| {
                let mut random = fastrand::Rng::with_seed(pe as u64);
                (0..3000).map(move |i| {
                    let len = if i % 1000 == 0 { 32768 } else { random.usize(..500) };
                    (random.usize(..pes), vec![random.u16(..); len])
                })
            };
            let mut got = Vec::new();
            job.world().mailboxes(|scope| {
                let mailbox =
                    scope.open_for_slices(32768, |item: &[u16], _| got.push(item.to_vec()))?;
                items(job.pe()).for_each(|(pe, item)| mailbox.send(pe, &item));
                Ok(())
            })?;
            let mine = (0..pes).flat_map(items).filter(|(pe, _)| *pe == job.pe());
            let mut expected: Vec<_> = mine.map(|(_, item)| item).collect();
            expected.sort();
            got.sort();
            assert!(got == expected);
            Ok(())
        });
    }
}

#[test]
fn a_drain_waits_for_a_tree_of_items_that_handlers_send() {
    test(4, |job| {
        let leaves = Cell::new(0);
        job.world().mailboxes(|scope| {
            let nodes = scope.open(|nodes: &[usize], mailbox| {
                for &node in nodes {
                    match node {
                        ..0x8000 => (2 * node..)
                            .take(2)
                            .for_each(|child| mailbox.send(child % 7 % 4, child)),
                        _ => leaves.update(|leaves| leaves + 1),
                    }
                }
            })?;
            for root in 0..3 {
                if job.pe() == root {
                    nodes.send(root, 1);
                }
                scope.drain()?;
                assert_eq!(job.world().reduce_value(leaves.take(), op::sum)?, 0x8000);
            }
            Ok(())
        })
    });
}

#[test]
fn a_mailbox_that_cannot_be_opened_fails_on_every_member() {
    test(2, |job| {
        let nested = Cell::new(None);
        job.world().mailboxes(|scope| {
            let too_long = scope.open_for_slices(1 + (job.pe() << 16), |_: &[u8], _| ());
            assert_eq!(
                too_long.unwrap_err().kind(),
                [ErrorKind::OutOfStep, ErrorKind::InvalidInput][job.pe()]
            );
            let nested = &nested;
            let mailbox = scope.open(move |_: &[u8], _| nested.set(scope.drain().err()))?;
            mailbox.send(job.pe(), 1);
            Ok(())
        })?;
        assert!(nested.take().unwrap().to_string().contains("handler"));
        Ok(())
    });
}

#[test]
fn a_scope_that_fails_drops_its_handlers() {
    test(1, |job| {
        let owned = std::rc::Rc::new(());
        let outcome = job.world().mailboxes(|scope| {
            let owned = owned.clone();
            scope.open(move |_: &[u8], _| panic!("{owned:?} has got an item"))?.send(0, 1);
            job.world().split_2d(0).map(drop)
        });
        assert!(outcome.is_err() && std::rc::Rc::strong_count(&owned) == 1);
        job.world().mailboxes(|scope| scope.drain())
    });
}

#[test]
fn a_distributed_array_acts_as_one_array() {
    test(3, |job| {
        for distribution in [Distribution::Block, Distribution::Cyclic] {
            for len in [0, 1, 4, 1000] {
                let mut array = job.distributed_array::<[u16; 3]>(len, distribution)?;
                let own: Vec<_> = array.own_indices().collect();
                assert!(
                    own.iter().enumerate().all(|(place, &i)| array.locate(i) == (job.pe(), place))
                );
                assert_eq!(job.world().reduce_value(own.len(), op::sum)?, len);

                array.scatter((job.pe()..len).step_by(3).rev().map(|i| (i, [i as u16, 0, 0])))?;
                array.update((0..5 * len).map(|i| (i % len, 2u8)), |element, more| {
                    element[1] += u16::from(more)
                })?;
                array.local(|part| {
                    part.iter_mut().zip(&own).for_each(|(element, &i)| element[2] = !(i as u16))
                })?;
                let indices: Vec<_> = (0..len * job.pe()).map(|i| i * 7 % len).collect();
                let expected: Vec<_> =
                    indices.iter().map(|&i| [i as u16, 30, !(i as u16)]).collect();
                assert_eq!(array.gather(indices.iter().copied())?, expected);
                assert!(
                    indices
                        .iter()
                        .zip(expected)
                        .take(20)
                        .all(|(&i, value)| array.at(i).get() == value)
                );
            }
        }
        let unequal = job.distributed_array::<u8>(7 + job.pe(), Distribution::Block);
        assert_eq!(unequal.unwrap_err().kind(), ErrorKind::OutOfStep);
        Ok(())
    });
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Bucket {
    weight: f64,
    owner: u32,
    count: u32,
}

#[test]
fn the_fields_of_a_struct_are_updated_atomically() {
    test(3, |job| {
        let buckets = job.array::<Bucket>(2)?;
        let (bucket, mut old) = (buckets.on(1).at(1), 7);
        for _ in 0..200 {
            bucket.field(|bucket| &bucket.weight).fetch_add_float(0.25);
            bucket.field(|bucket| &bucket.count).add(1);
        }
        farside::nonblocking(|scope| {
            scope.compare_and_swap(
                bucket.field(|bucket| &bucket.owner),
                0,
                job.pe() as u32 + 1,
                &mut old,
            );
            Ok(())
        })?;
        job.barrier()?;
        let Bucket { weight, owner, count } = bucket.get();
        assert_eq!((weight, count), (150.0, 600));
        assert_eq!(old, if owner == job.pe() as u32 + 1 { 0 } else { owner });
        Ok(())
    });
}

#[test]
fn a_field_must_lie_in_its_struct() {
    test(1, |job| {
        let cell = job.cell(0u64)?;
        let outside = AssertUnwindSafe(|| cell.own().field(|_| &1u32).load());
        assert!(catch_unwind(outside).is_err());
        Ok(())
    });
}

#[test]
fn a_request_can_be_awaited_and_any_thread_knows_its_pe() {
    test(3, |job| {
        let place = std::thread::spawn(|| (farside::pe(), farside::pes())).join().unwrap();
        assert_eq!(place, (job.pe(), 3));
        farside::nonblocking(|scope| {
            let mut sum = pin!(async { scope.reduce_value(job.world(), job.pe(), op::sum).await });
            loop {
                if let Poll::Ready(sum) = sum.as_mut().poll(&mut Context::from_waker(Waker::noop()))
                {
                    return sum.map(|sum| assert_eq!(sum, 3));
                }
            }
        })
    });
}
