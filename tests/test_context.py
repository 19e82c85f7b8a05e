import pytest

from kernelexec import BuiltInCodeExecutor, ClosedError, CodeExecutorContext, OptionError, VariableError

OPTIONS = "network max_memory timeout mounts secrets env allowed_modules isolation state_dir tools atomic input_files"
NEAR_MISSES = "sesion_id sessionId session cwd varables netwrk allow_network memory_limit maxMemory timout"


@pytest.mark.parametrize("keyword", [*OPTIONS.split(), *NEAR_MISSES.split()])
def test_a_keyword_that_would_do_nothing_is_refused(keyword):
    with pytest.raises(OptionError, match=rf"^{keyword}= has no effect.*CHANGELOG"):
        CodeExecutorContext("chat", **{keyword: False})


@pytest.mark.parametrize("keyword", ["conversation_id", "conversationId", "thread_id", "chat_id"])
def test_another_id_is_metadata_only_beside_a_session_id(keyword):
    assert CodeExecutorContext("chat", **{keyword: "a"}).metadata == {keyword: "a"}
    with pytest.raises(OptionError, match="Without session_id"):
        CodeExecutorContext(**{keyword: "a"})


def test_other_keywords_are_metadata():
    own = dict.fromkeys(["user_id", "session_name", "tenant", "request_id", "tool", "network_id", "version_id"], 1)
    assert CodeExecutorContext(**own).metadata == own


def test_old_seeds_stay_old_in_the_next_process(tmp_path):
    old, changed = CodeExecutorContext("chat", {"rows": [0]}), CodeExecutorContext("chat", {"rows": [1]})
    changed.set_variable("rows", [9])
    outputs = []
    for contexts in ([old, changed], [CodeExecutorContext("chat", {"rows": [1]})], [old, changed]):
        with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
            outputs += [executor.execute("rows[0] += 1; rows", context=each)["output"].strip() for each in contexts]
    assert outputs == ["[1]", "[10]", "[11]", "[12]", "[13]"]
    with pytest.raises(ClosedError, match="has ended"):
        old.get_variable("rows")


def test_a_seed_is_no_answer_after_an_eviction_that_could_not_save():
    context = CodeExecutorContext("chat", {"rows": [1]})
    with BuiltInCodeExecutor(max_sessions=1) as executor:
        executor.execute("rows.append(2)", context=context)
        executor.execute("1")
        assert context.get_variable("rows") == [1, 2]
        context = CodeExecutorContext("other", {"rows": [1]})
        executor.execute(
            "class Huge:\n    def __reduce__(self): raise MemoryError\nrows.append(Huge())", context=context
        )
        executor.execute("1")
        with pytest.raises(VariableError, match="evicted"):
            context.get_variable("rows")
        context.set_variable("rows", [5])
        assert context.get_variable("rows") == [5]


def test_a_large_file_in_a_working_directory_is_not_said_to_be_lost(tmp_path):
    with BuiltInCodeExecutor(working_directory=tmp_path) as executor:
        assert executor.execute("open('big', 'wb').write(bytes(6 * 2**20))")["notices"] == []
    assert (tmp_path / "big").stat().st_size == 6 * 2**20


@pytest.mark.parametrize(
    "url", ["https://example.test/x", "memory:///", "s3://", "s3://key:hunter2@bucket", "s3://bucket?key=hunter2"]
)
def test_a_url_that_is_no_bucket_is_not_taken_for_a_folder(url):
    with pytest.raises(OptionError, match=r"state_dir.*URL") as raised:
        BuiltInCodeExecutor(state_dir=url)
    assert "hunter2" not in str(raised.value)
