import gc
import weakref

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.contrib import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import nn

import smhook
from tests.helpers import notices
from tests.smhook_mx import nets
from tests.smhook_mx.nets import EVAL, ROWS, TRAIN, assert_stored, batch, watching, watching_all


def curve(out_dir, name, mode=TRAIN):
    return [float(x) for x in smhook.create_trial(out_dir).tensor(name).values(mode).values()]


def modes_of(out_dir):
    trial = smhook.create_trial(out_dir)
    return "".join(trial.mode(step).name[0] for step in trial.steps())


def test_health_has_loss_rate_and_norm_on_every_step(out_dir):
    net, losses, norms = nets.mlp(), [], []
    schedule = mx.lr_scheduler.FactorScheduler(step=1, factor=0.5)
    trainer = gluon.Trainer(
        net.collect_params(), "sgd", {"learning_rate": 0.1, "lr_scheduler": schedule}
    )
    with watching(out_dir, net):
        for number in range(12):
            losses.append(nets.backward(net, *batch(number, rows=2 + number)).sum())
            norms.append(nets.norm(nets.gradients(net)))
            trainer.step(2 + number)
    assert curve(out_dir, "loss") == pytest.approx(losses, rel=1e-6)
    assert curve(out_dir, "batch_size") == list(range(2, 14))
    assert curve(out_dir, "gradient_norm") == pytest.approx(norms, rel=1e-6)
    assert curve(out_dir, "learning_rate") == [0.1 * 0.5**step for step in range(12)]


def test_known_losses_are_stored_as_they_are(out_dir):
    net = nets.mlp()
    with watching(out_dir, net):
        trainer = nets.sgd(net)
        for value in (1, 1, 100):
            with autograd.record():
                loss = net(batch(0)[0]).sum() * 0 + value
                autograd.backward([loss])
            trainer.step(1)
    assert curve(out_dir, "loss") == [1, 1, 100]


@pytest.mark.parametrize("is_after_update", [False, True])
def test_a_recorded_loss_replaces_the_detected_one(out_dir, is_after_update):
    net = nets.mlp()
    with watching(out_dir, net) as hook:
        trainer = nets.sgd(net)
        nets.backward(net, *batch(0))
        calls = [lambda: hook.record_loss(mx.nd.array([2, 4])), lambda: trainer.step(ROWS)]
        for call in calls[::-1] if is_after_update else calls:
            call()
    assert (curve(out_dir, "loss"), curve(out_dir, "batch_size")) == ([3], [1])


def test_micro_batches_are_one_step(out_dir):
    net, expected = nets.mlp(), []
    net.collect_params().setattr("grad_req", "add")
    with watching_all(out_dir, net, every=2):
        trainer = nets.sgd(net)
        for number in range(3):
            loss = sum(nets.backward(net, *batch(2 * number + i)).sum() for i in range(2))
            expected.append(nets.gradients(net) | {"loss": loss})
            trainer.step(2 * ROWS)
            net.collect_params().zero_grad()
    assert modes_of(out_dir) == "TTT"
    assert_stored(smhook.create_trial(out_dir), 2, expected[2], rtol=1e-6)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("is_clipped", [False, True])
def test_gradients_are_summed_and_clipped_and_their_norm_is_not(out_dir, devices, is_clipped):
    contexts, net = [mx.cpu(i) for i in range(devices)], nets.mlp()
    net.collect_params().reset_ctx(contexts)
    with watching_all(out_dir, net):
        trainer = nets.sgd(net, update_on_kvstore=False if is_clipped else None)
        for number in range(2):
            shards = zip(
                *(gluon.utils.split_and_load(x, contexts) for x in batch(number)), strict=True
            )
            with autograd.record():
                losses = [nets.cross_entropy()(net(x), y) for x, y in shards]
            for loss in losses:
                loss.backward()
            weights, gradients = nets.weights(net), nets.gradients(net)
            if is_clipped:
                trainer.allreduce_grads()
                for context in contexts:
                    arrays = [x.grad(context) for x in net.collect_params().values()]
                    gluon.utils.clip_global_norm(arrays, 0.01)
            (trainer.update if is_clipped else trainer.step)(ROWS)
    factor = 0.01 / nets.norm(gradients) if is_clipped else 1
    expected = weights | {name: factor * x for name, x in gradients.items()}
    expected["gradient_norm"] = nets.norm(gradients)
    expected["loss"] = sum(loss.asnumpy().sum() for loss in losses)
    assert modes_of(out_dir) == "TT"
    assert_stored(smhook.create_trial(out_dir), 1, expected, rtol=1e-5)


def test_modes_are_inferred_and_evaluation_has_its_loss(out_dir):
    net, losses = nets.mlp(), []
    with watching(out_dir, net):
        trainer = nets.sgd(net)
        for _ in range(2):
            nets.train(net, 2, trainer)
            for x, y in (batch(7, rows=20), batch(8, rows=3)):
                losses.append(nets.cross_entropy()(net(x), y).asnumpy().sum())
    assert modes_of(out_dir) == "TTEETTEE"
    assert curve(out_dir, "loss", EVAL) == pytest.approx(losses, rel=1e-6)
    assert curve(out_dir, "batch_size", EVAL) == [20, 3, 20, 3]


def test_set_mode_beats_inference(out_dir):
    net = nets.mlp()
    with watching_all(out_dir, net) as hook:
        hook.set_mode(TRAIN)
        nets.train(net, 2)
        net(batch(0)[0])
        hook.set_mode(EVAL)
        for _ in range(2):
            with autograd.record():
                net(batch(0)[0])
        hook.set_mode(smhook.modes.PREDICT)
        net(batch(0)[0])
    assert modes_of(out_dir) == "TTEEP"


def test_unrecorded_passes_inside_a_step_start_none(out_dir):
    student, teacher = nets.mlp(), nets.mlp("teacher_")
    with watching_all(out_dir, student, teacher):
        trainer = nets.sgd(student)
        for number in range(3):
            x = batch(number)[0]
            target = teacher(x + 1)
            with autograd.record():
                output = student(x)
                loss = gluon.loss.L2Loss()(output, target)
            student(x * 5)
            loss.backward()
            trainer.step(ROWS)
    assert modes_of(out_dir) == "TTT"
    assert_stored(smhook.create_trial(out_dir), 2, {"net_output_0": output.asnumpy()})


@pytest.mark.parametrize("generator_first", [False, True])
def test_an_iteration_of_a_gan_is_one_step(out_dir, generator_first):
    generator = nets.sequence(lambda: nn.Dense(4), prefix="g_")
    critic = nets.sequence(lambda: nn.Dense(1), prefix="d_")
    trainers = {generator: nets.sgd(generator), critic: nets.sgd(critic, rate=0.2)}
    with watching_all(out_dir, generator, critic):
        for number in range(3):
            real, gradients, total = batch(number)[0], {}, 0
            for net in (generator, critic) if generator_first else (critic, generator):
                with autograd.record():
                    fake = generator(real * 2)
                    loss = (
                        -critic(fake) if net is generator else critic(fake.detach()) - critic(real)
                    )
                loss.backward()
                gradients |= nets.gradients(net)
                total += loss.asnumpy().sum()
                trainers[net].step(ROWS)
    assert modes_of(out_dir) == "TTT"
    expected = gradients | {"loss": total, "gradient_norm": nets.norm(gradients)}
    assert_stored(smhook.create_trial(out_dir), 2, expected, rtol=1e-5)
    assert {curve(out_dir, name)[0] for name in ("learning_rate", "learning_rate_2")} == {0.1, 0.2}


def test_a_trainer_that_never_steps_is_not_waited_for(out_dir):
    net, idle = nets.mlp(), nets.mlp("idle_")
    nets.sgd(idle)
    with watching(out_dir, net, idle):
        losses = nets.train(net, 4)
    assert curve(out_dir, "loss") == pytest.approx([x.sum() for x in losses], rel=1e-6)


def test_a_loop_without_a_trainer(out_dir):
    net = nets.mlp()
    with watching_all(out_dir, net):
        for number in range(3):
            loss = nets.backward(net, *batch(number)).sum()
            expected = nets.weights(net) | nets.gradients(net) | {"loss": loss}
            for parameter in net.collect_params().values():
                parameter.data()[:] -= 0.1 * parameter.grad()
    expected["update/net_dense1_bias"] = -0.1 * expected["gradient/net_dense1_bias"]
    assert modes_of(out_dir) == "TTT"
    assert_stored(smhook.create_trial(out_dir), 2, expected, rtol=1e-5)


def test_a_net_inside_an_unregistered_hybridized_block(out_dir):
    net, outer = nets.mlp(), nn.HybridSequential()
    outer.add(net)
    outer.hybridize()
    with watching(out_dir, net):
        losses = nets.train(outer, 3)
    assert curve(out_dir, "loss") == pytest.approx([x.sum() for x in losses], rel=1e-6)
    (message,) = notices(smhook.create_trial(out_dir))
    assert "outermost" in message


def test_a_step_block_holds_several_updates(out_dir):
    net = nets.mlp()
    with watching(out_dir, net) as hook:
        trainer, totals = nets.sgd(net), []
        for _ in range(2):
            with hook.step():
                totals.append(np.sum(nets.train(net, 2, trainer)))
        with hook.step(EVAL):
            nets.cross_entropy()(net(batch(0)[0]), batch(0)[1])
    assert modes_of(out_dir) == "TTE"
    assert curve(out_dir, "loss") == pytest.approx(totals, rel=1e-6)


@pytest.mark.parametrize("is_unscaled_by_loop", [False, True])
def test_a_loss_scale_is_taken_out_and_an_overflow_is_no_fault(out_dir, is_unscaled_by_loop):
    plain, net = nets.mlp(), nets.mlp("amp_")
    loss = nets.backward(plain, *batch(0)).sum()
    net[0].weight.set_data(plain[0].weight.data()), net[1].weight.set_data(plain[1].weight.data())
    trainer = nets.sgd(net)
    # What amp.init_trainer does. It wants amp.init, which rewrites MXNet for the whole process.
    trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), 1.0
    with watching_all(out_dir, net):
        for overflows in (True, False):
            x, y = batch(0)
            with (
                autograd.record(),
                amp.scale_loss(nets.cross_entropy()(net(x), y), trainer) as scaled,
            ):
                scaled.backward(mx.nd.ones(ROWS) * 1e35 if overflows else None)
            if is_unscaled_by_loop:
                amp.unscale(trainer)
            trainer.step(ROWS)
    gradients = {k.replace("net_", "amp_"): x for k, x in nets.gradients(plain).items()}
    expected = gradients | {"loss": loss, "gradient_norm": nets.norm(gradients)}
    assert_stored(smhook.create_trial(out_dir), 1, expected, rtol=1e-5)
    assert curve(out_dir, "update_skipped") == [1, 0]
    assert curve(out_dir, "loss_scale") == [2**16, 2**16]


def test_flush_commits_an_updated_step_and_late_values_join_it(out_dir):
    net = nets.mlp()
    with watching(out_dir, net) as hook:
        nets.train(net, 2)
        assert hook.flush()
        assert smhook.create_trial(out_dir).tensor("loss").steps() == [0, 1]
        hook.save_scalar("late", mx.nd.array([5]))
    assert smhook.create_trial(out_dir).tensor("scalar/late").steps() == [1]


def test_an_error_in_the_users_pass_is_theirs_and_recording_goes_on(out_dir):
    net = nets.mlp()
    with watching_all(out_dir, net, strict=False):
        trainer = nets.sgd(net)
        nets.train(net, 1, trainer)
        with pytest.raises(mx.MXNetError):
            nets.backward(net, *batch(0, shape=(9,)))
        nets.train(net, 1, trainer)
    assert modes_of(out_dir) == "TT"
    assert notices(smhook.create_trial(out_dir)) == []


def test_two_hooks_close_in_any_order_and_keep_nothing_alive(tmp_path):
    call, one, other = gluon.Block.__call__, nets.mlp(), nets.mlp("other_")
    first, second = watching(tmp_path / "a", one), watching(tmp_path / "b", other)
    nets.train(one, 1), nets.train(other, 2)
    first.close()
    nets.train(one, 1), nets.train(other, 1)
    second.close()
    assert (modes_of(tmp_path / "a"), modes_of(tmp_path / "b")) == ("T", "TTT")
    assert gluon.Block.__call__ is call
    references = [weakref.ref(one), weakref.ref(other[0].weight)]
    del one, other
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_step_block_suits_a_loop_that_has_a_trainer_and_updates_by_hand(out_dir):
    net = nets.mlp()
    nets.sgd(net)
    with watching_all(out_dir, net) as hook:
        for number in range(2):
            with hook.step():
                loss = nets.backward(net, *batch(number)).sum()
                net[1].bias.data()[:] += 1
    expected = nets.gradients(net) | {"loss": loss, "update/net_dense1_bias": np.ones(3)}
    assert_stored(smhook.create_trial(out_dir), 1, expected, rtol=1e-6)


def test_a_backward_pass_in_evaluation_is_not_in_the_next_loss(out_dir):
    net = nets.mlp()
    with watching(out_dir, net) as hook:
        trainer = nets.sgd(net)
        hook.set_mode(EVAL)
        nets.backward(net, *batch(5))
        hook.set_mode(TRAIN)
        (loss,) = nets.train(net, 1, trainer)
    assert curve(out_dir, "loss") == pytest.approx([loss.sum()], rel=1e-6)


def test_a_backward_function_that_was_imported_early_is_reported(out_dir):
    net, backward, norms = nets.mlp(), autograd.backward, []
    with watching(out_dir, net):
        trainer = nets.sgd(net)
        for number in range(2):
            with autograd.record():
                backward(net(batch(number)[0]))
            norms.append(nets.norm(nets.gradients(net)))
            trainer.step(ROWS)
    assert curve(out_dir, "gradient_norm") == pytest.approx(norms, rel=1e-6)
    (message,) = notices(smhook.create_trial(out_dir))
    assert "record_loss" in message
