//! Channels.

use farside::{ErrorKind, test};

#[test]
fn messages_of_random_lengths_arrive_whole_and_in_order() {
    for (pes, capacity) in [(1, 1), (2, 1), (2, 3), (5, 2)] {
        test(pes, |job| {
            let (sender, receiver) =
                job.channel::<u32>(300, capacity, Some((job.pe() + 1) % pes))?;
            let (mut sender, mut receiver) = sender.zip(receiver).unwrap();
            assert_eq!((receiver.pe() + 2) % pes, sender.pe());
            let messages = |pe: usize| {
                let mut random = fastrand::Rng::with_seed(pe as u64);
                (0..3000).map(move |_| vec![random.u32(..); random.usize(..=300)])
            };
            let outgoing = messages(job.pe());
            std::thread::scope(|threads| {
                threads.spawn(move || {
                    for message in outgoing {
                        match message.len() % 3 {
                            0 => sender.send(&message).unwrap(),
                            1 => {
                                while !sender.is_ready() {}
                                sender.send(&message).unwrap();
                            }
                            _ => sender
                                .send_with(message.len(), |m| m.copy_from_slice(&message))
                                .unwrap(),
                        }
                    }
                });
                for expected in messages(receiver.pe()) {
                    let mut message = receiver.recv()?;
                    std::thread::yield_now();
                    assert_eq!(*message, expected);
                    message.fill(u32::MAX);
                }
                assert_eq!(receiver.recv().unwrap_err().kind(), ErrorKind::Closed);
                Ok(())
            })
        });
    }
}

#[test]
fn credits_bound_the_messages_in_flight() {
    test(2, |job| {
        let (mut sender, mut receiver) = job.channel::<u8>(1, 2, (job.pe() == 0).then_some(1))?;
        assert_eq!((sender.is_some(), receiver.is_some()), (job.pe() == 0, job.pe() == 1));
        let mut sends = |expected: &[bool]| {
            job.barrier()?;
            if let Some(sender) = &mut sender {
                for &has_enough_stack in expected {
                    assert_eq!(sender.is_ready(), has_enough_stack);
                    if has_enough_stack {
                        sender.send(&[expected.len() as u8])?;
                    }
                }
            }
            job.barrier()
        };
        assert!(receiver.as_mut().is_none_or(|receiver| receiver.try_recv().unwrap().is_none()));
        sends(&[true, true, false])?;
        std::mem::forget(receiver.as_mut().map(|receiver| receiver.recv()));
        sends(&[false])?;
        let held = receiver.as_mut().map(|receiver| receiver.try_recv().unwrap().unwrap());
        assert!(held.as_deref().is_none_or(|message| message == [3]));
        sends(&[false])?;
        drop(held);
        sends(&[true, false])
    });
}

#[test]
fn a_sender_that_waits_for_a_dropped_receiver_gets_an_error() {
    test(2, |job| {
        if let (Some(mut sender), _) = job.channel::<u8>(1, 1, (job.pe() == 0).then_some(1))? {
            let error = sender.send(&[1]).and_then(|()| sender.send(&[2])).unwrap_err();
            assert_eq!(error.to_string(), "PE 0: Sender::send: PE 1 has dropped its end");
        }
        Ok(())
    });
}

#[test]
fn two_senders_to_one_pe_are_refused_on_every_pe() {
    test(3, |job| {
        let error = job.channel::<u8>(1, 1, (job.pe() > 0).then_some(0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("several PEs send to PE 0"));
        Ok(())
    });
}
