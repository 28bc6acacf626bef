//! PEs that disagree, bad arguments, and what `farside::test` makes of a failure.

use farside::{Error, ErrorKind, Job, Result, SignalOp, Strides, nonblocking, op, test};
use std::panic::{AssertUnwindSafe, catch_unwind};

#[track_caller]
fn is_out_of_step<T>(outcome: Result<T>, words: &str) {
    let Err(error) = outcome else { panic!("it succeeded") };
    assert!(error.kind() == ErrorKind::OutOfStep && error.to_string().contains(words), "{error}");
}

#[test]
fn allocations_and_frees_that_differ_are_errors_and_harm_nothing() {
    test(3, |job| {
        let (odd, kept) = (job.pe() == 1, job.cell(7)?);
        is_out_of_step(job.array::<u64>(8 + usize::from(odd)), "9 elements of 8 bytes");
        let array = |len| job.array::<u64>(len).map(drop);
        is_out_of_step(if odd { job.array::<u32>(16).map(drop) } else { array(8) }, "16 elements");
        is_out_of_step(if odd { job.signal().map(drop) } else { array(8) }, "signals");
        is_out_of_step(if odd { job.new_lock().map(drop) } else { array(1) }, "a lock");
        is_out_of_step(
            if odd { job.channel::<u8>(1, 1, None).map(drop) } else { array(24) },
            "a channel",
        );

        is_out_of_step(if odd { job.cell(0u64).map(drop) } else { array(1) }, "a cell");

        let (mut first, mut second) = (job.array::<u8>(1)?, job.array::<u8>(1)?);
        if odd {
            std::mem::swap(&mut first, &mut second);
        }
        is_out_of_step(job.free(first), "to free the block");
        is_out_of_step(if odd { job.free(second) } else { array(1) }, "to free the block");
        assert_eq!(job.world().reduce_value(kept.on(1).get(), op::sum)?, 21);
        Ok(())
    });
}

#[test]
#[should_panic(expected = "farside::run: the team's PEs made different collective calls")]
fn local_phases_of_different_arrays_lend_nothing() {
    test(11, |job| {
        let passed = job.signal()?;
        let mut arrays = [job.array::<u8>(1)?, job.array::<u8>(1)?];
        is_out_of_step(job.local(&mut arrays[job.pe() / 10], |_| panic!("it was lent")), "");
        is_out_of_step(job.array::<u8>(1), "");
        // The world team is broken, so the run fails at its end. No PE gets that far unless all
        // PEs have reached this line.
        (0..11).for_each(|pe| passed.send(SignalOp::Add(1), pe));
        passed.wait_for(11);
        Ok(())
    });
}

#[test]
#[should_panic(expected = "PE 0: Job::local: this PE is in the end of a local phase")]
fn a_pe_cannot_leave_a_local_phase_that_a_peer_is_still_in() {
    test(2, |job| {
        let (mut array, never) = (job.array::<u8>(1)?, job.signal()?);
        job.local(&mut array, |_| {
            if job.pe() == 1 {
                is_out_of_step(job.barrier(), "");
                never.wait_for(1);
            }
        })
    });
}

#[test]
fn slices_that_differ_between_members_are_out_of_step_at_every_length() {
    test(2, |job| {
        let (dest, source) = (job.array::<u64>(2000)?, job.array::<u64>(2000)?);
        for len in [1, 4, 1000] {
            let (team, own) =
                (job.world().split_2d(2)?.0, source.slice(job.pe() * len..).slice(..len));
            // A PE reads only its own source in an fcollect, so that slice may differ between PEs.
            team.fcollect(dest.slice(..2 * len), own)?;
            let reduce =
                nonblocking(|scope| scope.reduce(&team, dest.slice(..len), own, op::sum).wait());
            is_out_of_step(reduce, "slices");
            is_out_of_step(team.reduce(dest.slice(..len), own, op::sum), "slices");
        }
        Ok(())
    });
}

#[test]
fn a_failed_nonblocking_call_does_not_outlast_its_run() {
    let too_short = |job: &Job| {
        let array = job.array::<u8>(2)?;
        nonblocking(|scope| scope.collect(job.world(), array.slice(..1), &array).wait())
    };
    assert_eq!(farside::run(too_short).unwrap_err().kind(), ErrorKind::InvalidInput);
    farside::run(|job| nonblocking(|scope| scope.barrier(job.world()).wait())).unwrap();
}

#[test]
fn a_member_that_uses_a_team_which_another_has_dropped_gets_an_error() {
    test(2, |job| {
        let team = job.world().split_strided(0, 1, 2)?.unwrap();
        if job.pe() == 1 {
            is_out_of_step(team.barrier(), "PE 0 has dropped the team");
        }
        Ok(())
    });
}

#[test]
#[should_panic(expected = "boom")]
fn a_test_fails_with_the_message_of_a_pe_that_panics() {
    test(2, |job| job.barrier());
    test(3, |job| if job.pe() == 2 { panic!("boom") } else { job.barrier() });
}

#[test]
#[should_panic(expected = "PE 1: farside::test: the test returned PE 1: Team::split_2d")]
fn a_test_fails_when_a_pe_returns_an_error() {
    test(2, |job| if job.pe() == 1 { job.world().split_2d(0).map(drop) } else { job.barrier() });
}

#[test]
#[should_panic(expected = "ended before its test had passed")]
fn a_test_fails_when_a_pe_exits_early_with_success() {
    test(2, |job| if job.pe() == 1 { std::process::exit(0) } else { job.barrier() });
}

#[track_caller]
fn panics<R>(words: &str, work: impl FnOnce() -> R) {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { panic!("no panic: {words}") };
    let message =
        payload.downcast_ref::<String>().map_or_else(|| *payload.downcast_ref().unwrap(), |s| &**s);
    assert!(message.contains(words), "{message}");
}

fn bad_arguments(job: &Job) -> Result<()> {
    let (array, signal, world) = (job.array::<u64>(4)?, job.signal()?, job.world());
    let (own, mut buffer) = (array.own(), [1; 4]);
    panics("PE 1 is out of range", || array.on(1));
    panics("PE 1 is out of range", || signal.send(SignalOp::Add(1), 1));
    panics("PE 1 is out of range", || job.context().on(&array, 1));
    panics("PE 1 is out of range", || world.broadcast_value(0, 1));
    panics("PE 1 is out of range", || job.channel::<u8>(1, 1, Some(1)));
    panics("index 4 is out of range for 4", || own.at(4));
    panics("4 elements from index 1", || own.put(1, &buffer));
    panics("out of range", || own.get(usize::MAX, &mut buffer));
    panics("out of range", || own.put_with_signal(1, &buffer, &signal, SignalOp::Add(1)));
    panics("out of range", || own.copy_from(1, own));
    panics("out of range", || own.put_strided(0, &buffer, Strides::new(3).remote(2)));
    panics("out of range", || own.get_strided(0, &mut buffer, Strides::new(3).local(2)));
    panics("address space", || own.put_strided(0, &buffer, Strides::new(3).remote(usize::MAX)));
    panics("out of range", || array.slice(..=usize::MAX));
    panics("out of range", || array.slice(5..));
    panics("dest has 3 elements, but must have 4", || {
        world.reduce(array.slice(1..), &array, op::sum)
    });
    panics("dest has 2 elements, but must have 4", || world.alltoall_strided(&array, 2, &array, 1));
    panics("at least one message", || job.channel::<u8>(1, 0, None));
    let mut sender = job.channel::<u8>(1, 1, Some(0))?.0.unwrap();
    panics("a message of 2 elements", || sender.send_with(2, |_| {}));
    assert_eq!((own.to_vec(), signal.value()), (vec![0; 4], 0));
    Ok(())
}

#[test]
fn bad_arguments_panic_and_write_nothing() {
    farside::run(bad_arguments).unwrap();
}

#[test]
fn a_run_can_follow_one_that_failed_but_cannot_be_inside_one() {
    panics("boom", || {
        farside::run::<(), Error>(|job| job.local(&mut job.array::<u8>(1)?, |_| panic!("boom")))
    });
    let nested = farside::run(|_| farside::run(|job| job.barrier()));
    assert_eq!(nested.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(farside::run(|job| job.cell(3).map(|cell| cell.own().get())).unwrap(), 3);
}
