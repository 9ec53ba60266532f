"""Load-test any served model with Locust's own command, web UI, or master and workers.

locust -f examples/locustfile.py --host 127.0.0.1:8001 --model minilm
"""

from locust import events

from slipway_build.load.user import ModelUser


class Caller(ModelUser):
    pass


@events.init_command_line_parser.add_listener
def add_options(parser):
    parser.add_argument("--model", default="", env_var="LOCUST_MODEL", help="The model's name")
    parser.add_argument("--items", type=int, default=1, help="Texts, documents or rows a call")
    parser.add_argument(
        "--rate",
        type=float,
        default=0.0,
        help="Calls a second from each user. With 0, each calls again when it is answered",
    )
    parser.add_argument("--samples", include_in_web_ui=False, help="Your own inputs")
    parser.add_argument("--column", include_in_web_ui=False, help="The column that has the texts")


@events.init.add_listener
def take_files(environment, **_):
    # Only from this process's command line, so that the web UI cannot choose a file to be sent.
    Caller.samples = environment.parsed_options.samples
    Caller.column = environment.parsed_options.column


@events.test_start.add_listener
def take_options(environment, **_):
    # By now they hold what the web UI or the master has set.
    options = environment.parsed_options
    Caller.model, Caller.items, Caller.rate = options.model, options.items, options.rate
