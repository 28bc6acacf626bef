//! Borrows that would let safe code race. A comment gives the error that its line must get.

use farside::{Job, Plan, Result, nonblocking};

fn keeping_a_slice_across_a_remote_phase(job: &Job) -> Result<()> {
    let mut array = job.array::<u8>(1)?;
    #[cfg(feature = "mistakes")]
    let _slice = job.local(&mut array, |slice| slice)?; // lifetime may not live long enough
    job.local(&mut array, |slice| slice[0] = 1)
}

fn putting_during_a_local_phase(job: &Job) -> Result<()> {
    let mut array = job.array::<u8>(1)?;
    let remote = array.on(0);
    #[cfg(feature = "mistakes")]
    job.local(&mut array, |_| remote.put(0, &[1]))?; // E0502
    remote.put(0, &[1]);
    job.local(&mut array, |_| ())
}

fn using_a_freed_array(job: &Job) -> Result<()> {
    let array = job.array::<u8>(1)?;
    let remote = array.on(0);
    #[cfg(feature = "mistakes")]
    job.free(array)?; // E0505
    remote.put(0, &[1]);
    Ok(())
}

fn touching_buffers_in_flight(job: &Job) -> Result<()> {
    let (array, mut source, mut dest) = (job.array::<u8>(1)?, [1], [0]);
    nonblocking(|scope| {
        scope.put(array.on(0), 0, &source);
        #[cfg(feature = "mistakes")]
        source.fill(2); // E0502
        scope.get(array.on(0), 0, &mut dest);
        #[cfg(feature = "mistakes")]
        let _early = dest[0]; // E0503
        Ok(())
    })?;
    source.fill(dest[0]);
    Ok(())
}

fn freeing_a_buffer_in_flight(job: &Job) -> Result<()> {
    let array = job.array::<u8>(1)?;
    nonblocking(|scope| {
        let _dies_with_the_closure = [1];
        #[cfg(feature = "mistakes")]
        scope.put(array.on(0), 0, &_dies_with_the_closure); // E0597
        scope.put(array.on(0), 0, &[1]);
        Ok(())
    })
}

fn lending_an_array_that_a_collective_is_filling(job: &Job) -> Result<()> {
    let mut array = job.array::<u8>(1)?;
    nonblocking(|scope| {
        std::mem::forget(scope.broadcast(job.world(), &array, &array, 0));
        #[cfg(feature = "mistakes")]
        job.local(&mut array, |_| ())?; // E0502
        Ok(())
    })?;
    job.local(&mut array, |_| ())
}

fn freeing_what_a_plan_uses(job: &Job) -> Result<()> {
    let (array, table) = (job.array::<u8>(1)?, Box::new([1]));
    let mut plan = Plan::new(job.world());
    plan.reduce_local(&array, &array, |left, _| left + table[0]);
    #[cfg(feature = "mistakes")]
    drop(table); // E0505
    #[cfg(feature = "mistakes")]
    job.free(array)?; // E0505
    nonblocking(|scope| {
        scope.start(&plan, 1);
        #[cfg(feature = "mistakes")]
        plan.fence(); // E0502
        Ok(())
    })
}

fn keeping_a_message_past_its_credit(job: &Job) -> Result<()> {
    let mut receiver = job.channel::<u8>(1, 1, Some(job.pe()))?.1.unwrap();
    let message = receiver.recv()?;
    let slice: &[u8] = &message;
    #[cfg(feature = "mistakes")]
    drop(message); // E0505
    #[cfg(feature = "mistakes")]
    receiver.recv()?; // E0499
    assert_eq!(slice, [0]);
    Ok(())
}

fn outliving_the_job(_: &Job) -> Result<()> {
    #[cfg(feature = "mistakes")]
    farside::run(|job| job.array::<u8>(1))?; // lifetime may not live long enough
    #[cfg(feature = "mistakes")]
    farside::run(|job| job.world().split_2d(1))?; // lifetime may not live long enough
    farside::run(|job| job.array::<u8>(1).map(|array| array.len())).map(drop)
}

fn main() {
    let _ = [
        keeping_a_slice_across_a_remote_phase,
        putting_during_a_local_phase,
        using_a_freed_array,
        touching_buffers_in_flight,
        freeing_a_buffer_in_flight,
        keeping_a_message_past_its_credit,
        lending_an_array_that_a_collective_is_filling,
        freeing_what_a_plan_uses,
        outliving_the_job,
    ];
}
