import guards


def test_the_list_of_guards_matches_the_source():
    gone = [name for name, each in guards.GUARDS.items() if each.text not in each.path.read_text()]
    assert gone == []
