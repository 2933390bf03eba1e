"""What the prompt cache promises on every kind of model. Each scenario returns the requests that it served."""

from tests.support.slots import managing, prose


def a_new_question_under_the_same_system_text(model, system, folder, **settings):
    with managing(model, **settings) as rig:
        rig.ask(rig.chat(system, "What is in the first file?"))
        hit = rig.ask(rig.chat(system, "Who are you?"))
    assert hit.share_cached >= 0.95
    return [hit]


def the_next_turn_after_a_side_request_took_the_only_slot(model, system, folder, **settings):
    with managing(model, parallel=1, **settings) as rig:
        chat = rig.chat(system, "Hello")
        reply = rig.ask(chat).reply
        rig.ask(rig.chat("Make a title.", "Hello"))
        hit = rig.ask(chat.then(reply, "Go on."))
        assert rig.stats.hits["ram"] == 1
    assert hit.share_cached >= 0.95
    return [hit]


def a_conversation_cut_back_to_a_middle_turn_that_is_changed(model, system, folder, **settings):
    with managing(model, **settings) as rig:
        turns = [rig.chat(system, "Hello")]
        for turn in range(6):
            turns.append(turns[-1].then(prose(60, turn), prose(60, 10 + turn)))
        # All at once, so that no checkpoint comes for free at the end of a request.
        rig.ask(turns[-1])
        hit = rig.ask(turns[2].then(prose(60, 2), "No, stop."))
    assert hit.share_cached >= 0.95
    return [hit]


def the_next_turn_after_a_restart(model, system, folder, **settings):
    with managing(model, cache_dir=folder, **settings) as rig:
        chat = rig.chat(system, "Hello")
        following = chat.then(rig.ask(chat).reply, "Go on.")
    with managing(model, cache_dir=folder, **settings) as rig:
        hit = rig.ask(following)
        assert rig.stats.hits["disk"] == 1
    assert hit.share_cached >= 0.95
    return [hit]


def four_requests_at_once_on_a_cold_server(model, system, folder, **settings):
    with managing(model, **settings) as rig:
        chats = [rig.chat(system, question) for question in ("Why?", "Who is it?", "Where?", "Why not?")]
        clients = rig.together(*map(rig.client, chats))
        assert rig.stats.prompt_tokens <= 1.2 * len(chats[0].tokens)
        assert rig.stats.hits["fork"] == 3
    return clients


SCENARIOS = [
    a_new_question_under_the_same_system_text,
    the_next_turn_after_a_side_request_took_the_only_slot,
    a_conversation_cut_back_to_a_middle_turn_that_is_changed,
    the_next_turn_after_a_restart,
    four_requests_at_once_on_a_cold_server,
]
