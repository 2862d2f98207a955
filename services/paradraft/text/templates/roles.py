"""Messages in an order that a strict template takes. No text is lost, and none moves far."""

from itertools import takewhile

from paradraft.core.files import Json

EMPTY_ANSWER = {"role": "assistant", "content": ""}

_NO_RESULT = {"role": "tool", "content": "The call was interrupted."}


def keep_one_system(messages: list[Json]) -> list[Json]:
    """A later one stays in its place, as the user's. At the top it would spoil the prefix cache."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = [_as_user(one) if one["role"] == "system" else one for one in messages[len(leading) :]]
    return [*([_join(leading)] if leading else []), *rest]


def fold_system(messages: list[Json], *, into_last: bool) -> list[Json]:
    """Into the user's first message, or into their last."""
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] != "system":
        return messages
    if not users:
        return [_as_user(system), *rest]
    index = users[-1 if into_last else 0]
    rest[index] = _join([system, rest[index]])
    return rest


def alternate(messages: list[Json]) -> list[Json]:
    """The user begins, and speaks again only after the assistant has."""
    ordered: list[Json] = []
    for message in messages:
        role, previous = message["role"], ordered[-1]["role"] if ordered else "system"
        if role == previous and role in ("user", "assistant") and "tool_calls" not in ordered[-1]:
            message = _join([ordered.pop(), message])
        elif (previous, role) == ("system", "assistant"):
            ordered.append({"role": "user", "content": ""})
        elif (previous, role) == ("tool", "user"):
            ordered.append({"role": "assistant", "content": "OK."})
        ordered.append(message)
    return ordered


def pair_results(messages: list[Json]) -> list[Json]:
    """Each result follows its call. One without a call becomes the user's text."""
    groups, results = list[list[Json]](), list[Json]()
    for message in messages:
        if message["role"] != "tool":
            groups.append([message])
            if message["role"] == "assistant":
                results = groups[-1] if "tool_calls" in message else []
        elif results:
            results.append(message)
        else:
            groups.append([{"role": "user", "content": f"A tool returned:\n{message['content']}"}])
    for group in groups[:-1]:
        if len(group) == 1:
            calls = group[0].get("tool_calls", ())
            group += [_NO_RESULT | {"tool_call_id": call["id"]} for call in calls]
    return [message for group in groups for message in group]


def one_call_each(messages: list[Json]) -> list[Json]:
    """Each call is followed by its result, since that is how such templates pair them."""
    split, waiting = list[Json](), list[Json]()
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [one["tool_calls"][0]["id"] for one in waiting]
            given = message.get("tool_call_id")
            split += [waiting.pop(ids.index(given) if given in ids else 0), message]
            continue
        split += waiting
        calls = message.get("tool_calls", ())
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        if waiting:
            waiting[0] = message | {"tool_calls": calls[:1]}
        else:
            split.append(message)
    return split + waiting


def _as_user(message: Json) -> Json:
    return message | {"role": "user"}


def _join(messages: list[Json]) -> Json:
    content = "\n\n".join(filter(None, (message["content"] for message in messages)))
    return messages[0] | messages[-1] | {"content": content}
