from splitaudit_core.wire import splitaudit_pb2 as pb


def test_replies_have_no_room_for_predictions():
    replies = {method.output_type for method in pb.DESCRIPTOR.services_by_name["SplitLearning"].methods}
    assert {reply.name: list(reply.fields_by_name) for reply in replies} == {
        "JoinReply": ["session"],
        "StepReply": ["gradient", "extra_gradients"],
        "FetchReply": ["client_weights"],
        "SyncReply": [],
        "HeartbeatReply": [],
        "LeaveReply": [],
    }
