import base64

from kernelexec.kernel import messages
from kernelexec.kernel.transcript import MAX_DISPLAYS, Transcript
from support import picture


def say(text, name="stdout"):
    return messages.Stream(type="stream", name=name, text=text, omitted=0, tail="")


def show(text, data=None, **fields):
    return messages.Shown(type="display", data={"text/plain": text, **(data or {})}, **fields)


def transcribe(*received, limit=10_000):
    transcript = Transcript(limit, None)
    for message in received:
        transcript.receive(message)
    return transcript


def test_displays_get_lines_of_their_own_and_stderr_stays_out():
    transcript = transcribe(say("a"), say("oops", "stderr"), show("b"), say("c"))
    assert (transcript.output().render(), transcript.stdout.render()) == ("a\nb\nc", "ac")


def test_an_image_replaces_its_text_and_a_broken_one_does_not():
    png = base64.b64encode(picture()).decode()
    transcript = transcribe(show("good", {"image/png": png}), show("bad", {"image/png": "AAAA"}))
    assert (transcript.output().render(), len(transcript.images)) == ("bad\n", 1)


def test_a_waiting_clear_takes_effect_at_the_next_output():
    clear = messages.Clear(type="clear", wait=True)
    assert transcribe(say("old"), clear).output().render() == "old"
    assert transcribe(say("old"), clear, say("new")).output().render() == "new"


def test_an_update_replaces_only_its_own_display():
    shown = [show("a", display_id="1"), show("b"), show("c", display_id="1", update=True), show("d", update=True)]
    assert transcribe(*shown).output().render() == "c\nb\n"


def test_a_flood_of_displays_keeps_their_text_and_the_result():
    transcript = transcribe(*[show("x")] * (MAX_DISPLAYS + 5), show("end", is_result=True))
    assert transcript.output().render() == "x\n" * (MAX_DISPLAYS + 5) + "end\n"
    assert len(transcript.displays) == MAX_DISPLAYS + 1 and transcript.truncated and transcript.notices


def test_the_limit_holds_across_pieces():
    output = transcribe(*[say("a" * 150), show("b" * 150)] * 9, limit=200).output().render()
    assert len(output) <= 200 and output.startswith("aaa") and output.endswith("bbb\n")


def test_a_stream_that_is_cut_off_says_so_once(monkeypatch):
    monkeypatch.setattr("kernelexec.kernel.transcript._MAX_EVENT_BYTES", 1200)
    events = []
    transcript = Transcript(100, events.append)
    for _ in range(5):
        transcript.receive(messages.Stream(type="stream", name="stdout", text="a", omitted=0, tail=""))
    assert ([event.type for event in events], transcript.stdout.render()) == (["stdout", "stdout", "stderr"], "aaaaa")
