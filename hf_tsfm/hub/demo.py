"""The Gradio demo: its page layout and event handlers. Text from a visitor's file is always escaped."""

import html
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr
from gradio.blocks import Block

from ..checkpoints import ModelSource
from ..data.tables.options import TableOptions, get_choices
from ..evaluation.model_resolution import load_models
from ..forecasting.output import write_table
from ..models import TsfmPreTrainedModel
from .demo_backend import FILE_TYPES, MAX_FILE_BYTES, DemoResult, Table, read_column_names, run_forecast_and_backtest
from .examples import EXAMPLE_TABLES

logger = logging.getLogger(__name__)

Updates = dict[Block, Any]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

TITLE = "Forecast a table"
DEFAULT_HORIZON = 24
RETENTION_SECONDS = 1800
COLUMN_LABELS = {
    "time_column": "Time column",
    "id_column": "Series id columns",
    "target": "Target columns to forecast",
    "covariates": "Covariates known in advance",
    "past_covariates": "Covariates known only for the past",
}
OPTION_LABELS = {
    "freq": "Frequency",
    "aggregate": "Aggregate the rows of a period by",
    "fill": "Fill absent rows as",
    "na_values": "Missing value markers",
    "date_format": "Date format",
    "timezone": "Time zone",
    "decimal": "Decimal mark",
    "encoding": "Text encoding",
    "delimiter": "Field delimiter",
    "holidays": "Public holidays",
    "on_error": "If a series is invalid",
}
LABELS = COLUMN_LABELS | OPTION_LABELS
# Matches the parameter names in a message. The first alternative skips quoted text, which is the user's.
PARAMETER_PATTERN = re.compile(rf"(?<!\w)'[^']*'|\b({'|'.join(LABELS)}|future|horizon)\b(=?)")
CHOICE_LABELS = {"": "not set", "raise": "stop with an error", "skip": "skip it"}
HIDE_SCRIPT = "() => ({__type__: 'update', visible: false})"
SCROLL_SCRIPT = """() => { setTimeout(() => [...document.querySelectorAll('.failure, #chart')]
    .find(element => element.offsetParent)?.scrollIntoView({block: 'center'}), 200) }"""


def serve(
    models: Sequence[ModelSource],
    host: str | None = "127.0.0.1",
    port: int | None = None,
    block: bool = True,
    gpu_decorator: Decorator = lambda function: function,
) -> gr.Blocks:
    """Load the models that visitors can choose from, and serve the demo. Published Spaces import this name.

    Args:
        host: With None, Gradio reads it from the environment, as on a Space.
        gpu_decorator: Wraps the function that runs the model, such as `spaces.GPU` on ZeroGPU.
    """
    loaded_models = load_models(list(models), None, None)
    # Visitors see a directory's name and not its path, unless two directories share a name.
    labels = [Path(name).resolve().name if Path(name).is_dir() else name for name in loaded_models]
    if len(set(labels)) == len(labels):
        loaded_models = dict(zip(labels, loaded_models.values(), strict=True))
    app = DemoPage(loaded_models, gpu_decorator).app
    _, url, _ = app.launch(
        server_name=host,
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        run_history=False,
        enable_monitoring=False,
        max_file_size=MAX_FILE_BYTES,
        footer_links=[],
        # The stock themes fetch their fonts from Google.
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=Path(__file__).with_name("demo.css"),
        prevent_thread_lock=True,
        quiet=True,
    )
    logger.info(f"The demo is at {url} until you press Ctrl+C.")
    if block:
        app.block_thread()
    return app


class DemoPage:
    """The page. `inputs` and `errors` hold each input component and the error box below it, by parameter name."""

    def __init__(self, models: Mapping[str, TsfmPreTrainedModel], gpu_decorator: Decorator) -> None:
        # On ZeroGPU the arguments and the result are pickled, and exceptions lose their type.
        def run_model(table: Table, future: Table | None, model: str, **options: Any) -> DemoResult | str:
            try:
                if model not in models:
                    raise ValueError("Choose one of the listed models.")
                return run_forecast_and_backtest(table, future, model, models[model], **options)
            except ValueError as error:
                return str(error)

        self.run_model = gpu_decorator(run_model)
        self.inputs: dict[str, Any] = {}
        self.errors: dict[str, gr.HTML] = {}
        with gr.Blocks(title=TITLE, analytics_enabled=False, delete_cache=(60, RETENTION_SECONDS)) as self.app:
            gr.Markdown(f"# {TITLE}\nUpload a CSV, Excel or Parquet file, or pick an example.")
            with gr.Row():
                with gr.Column(scale=1, min_width=300):
                    self._add_settings(list(models))
                with gr.Column(scale=2, min_width=300), gr.Column(visible=False) as self.results:
                    self._add_results()
            self._add_events()
        self.app.queue(max_size=20)

    def _add_input(self, name: str, component: Block) -> None:
        self.inputs[name], self.errors[name] = component, gr.HTML(visible=False, elem_id=f"{name}-error")

    def _add_settings(self, model_names: list[str]) -> None:
        first_example = next(iter(EXAMPLE_TABLES))
        column_names = list(EXAMPLE_TABLES[first_example]()[0].columns)
        self._add_input("file", gr.File(label="Your table", file_types=list(FILE_TYPES), height=130, elem_id="file"))
        self.inputs["example"] = gr.Radio(list(EXAMPLE_TABLES), value=first_example, label="Or an example")
        self.inputs["model"] = gr.Dropdown(model_names, label="Model", filterable=False)
        self._add_input("horizon", gr.Number(DEFAULT_HORIZON, label="Horizon, in steps", precision=0))
        self.start_button = gr.Button("Forecast", variant="primary")
        with gr.Accordion("Columns and covariates", open=False) as self.column_section:
            gr.Markdown("The time, id and target columns are inferred if you leave them blank.")
            for name, label in COLUMN_LABELS.items():
                self._add_input(name, gr.Dropdown(column_names, value=[], label=label, multiselect=True))
            label = "Future table of the covariates"
            self._add_input("future", gr.File(label=label, file_types=list(FILE_TYPES), height=160, elem_id="future"))
        with gr.Accordion("More options", open=False) as self.option_section:
            options = {option.name: option for option in fields(TableOptions)}
            for name, label in OPTION_LABELS.items():
                option, text = options[name], {"label": label, "info": options[name].metadata["help"]}
                if name == "na_values":
                    text["info"] += " Press Enter after each."
                    component: Block = gr.Dropdown([], value=[], multiselect=True, allow_custom_value=True, **text)
                elif choices := get_choices(option.type):
                    values = choices if option.default else ("", *choices)
                    items = [(CHOICE_LABELS.get(value, value), value) for value in values]
                    component = gr.Dropdown(items, value=str(option.default or ""), filterable=False, **text)
                else:
                    component = gr.Textbox("", max_length=100, max_lines=1, **text)
                self._add_input(name, component)

    def _add_results(self) -> None:
        self.result = gr.State(time_to_live=RETENTION_SECONDS)
        self.warnings = gr.HTML(elem_id="warnings", padding=False)
        hint = "Type to search. In the chart, drag to zoom and double-click to reset."
        self.series = gr.Dropdown([], label="Series", info=hint, interactive=True)
        self.chart = gr.Plot(show_label=False, elem_id="chart")
        self.rows = gr.HTML(elem_id="rows", padding=False)
        self.download = gr.DownloadButton("Download all series as CSV")
        self.notes = gr.HTML(elem_id="notes", padding=False)

    def _add_events(self) -> None:
        inputs, file, example = list(self.inputs.values()), self.inputs["file"], self.inputs["example"]
        feedback = [self.results, self.column_section, self.option_section, *self.errors.values()]
        private: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
        gr.on([file.upload, file.clear], lambda path: self._reset(path, None), file, inputs + feedback, **private)
        example.input(lambda title: self._reset(None, title), example, inputs + feedback, **private)

        future = self.inputs["future"]
        edits = [component.input for component in inputs if component not in (file, future)]
        gr.on([*edits, future.upload, future.clear], None, None, self.results, js=HIDE_SCRIPT)
        self.series.input(self._show_series, [self.result, self.series], [self.chart, self.rows], **private)

        outputs = [self.result, self.warnings, self.series, self.chart, self.rows, self.download, self.notes]
        locking = {"outputs": [self.start_button, *inputs], "queue": False, **private}
        self.start_button.click(lambda: self._set_busy(True), **locking).then(
            self._forecast, set(inputs), outputs + feedback, api_name="forecast", show_progress="hidden"
        ).then(lambda: self._set_busy(False), **locking).then(None, js=SCROLL_SCRIPT)

    def _set_busy(self, is_busy: bool) -> Updates:
        """Lock the inputs during a forecast, so that a result never appears beside other settings."""
        button = gr.update(value="Forecasting…" if is_busy else "Forecast", interactive=not is_busy)
        locks = {component: gr.update(interactive=not is_busy) for component in self.inputs.values()}
        return {self.start_button: button, **locks}

    def _reset(self, upload: str | None, example: str | None) -> Updates:
        """Restore every setting but the model to its default, and offer the new table's columns."""
        updates = self._clear_feedback()
        try:
            column_names = read_column_names(_get_tables(upload, example, None)[0]) if upload or example else []
        except ValueError as error:
            column_names, updates = [], self._show_error(str(error), [upload])
        updates |= {self.inputs[name]: self.inputs[name].value for name in ("horizon", "future", *OPTION_LABELS)}
        updates |= {self.inputs[name]: gr.update(choices=column_names, value=[]) for name in COLUMN_LABELS}
        return updates | {self.inputs["file" if example else "example"]: None}

    def _forecast(self, data: Updates) -> Iterator[Updates]:
        values = {name: data[component] for name, component in self.inputs.items()}
        options = {name: values[name] for name in LABELS if values[name]}
        try:
            tables = _get_tables(values["file"], values["example"], values["future"])
        except ValueError as error:
            result: DemoResult | str = str(error)
        else:
            result = self.run_model(*tables, values["model"], horizon=values["horizon"], **options)
        if isinstance(result, str):
            yield self._show_error(result, [values["file"], values["future"]])
            return
        choices = result.list_series()
        # Gradio copies the file when it is yielded, before the directory is deleted.
        with TemporaryDirectory() as directory:
            write_table(result.forecast, download_path := Path(directory, "forecast.csv"))
            yield {
                **self._clear_feedback(),
                **self._show_series(result, choices[0][1]),
                self.results: gr.update(visible=True),
                self.result: result,
                self.series: gr.update(choices=choices, value=choices[0][1]),
                self.warnings: gr.update(value=_render(result.warnings, "caution"), visible=bool(result.warnings)),
                self.download: str(download_path),
                self.notes: f"<h3>Backtest</h3>{_render([result.verdict], 'note')}"
                f"<h3>How the table was read</h3>{_render(result.panel.notes, 'note')}",
            }

    def _show_series(self, result: DemoResult | None, series: int | None) -> Updates:
        if result is None:
            raise gr.Error("The result has expired. Press Forecast again.", print_exception=False)
        if series is None:
            return {self.chart: gr.skip()}
        rows = result.format_rows(series).to_html(index=False, border=0, escape=True)
        return {self.chart: result.create_chart(series), self.rows: rows}

    def _clear_feedback(self) -> Updates:
        return {component: gr.update(visible=False) for component in (self.results, *self.errors.values())}

    def _show_error(self, message: str, uploads: Iterable[str | None]) -> Updates:
        """Show `message` below the first input that it names, or else below the table."""
        for upload in filter(None, uploads):
            # The server's upload directory stays private.
            message = message.replace(upload, Path(upload).name)
        name = next((match[1] for match in PARAMETER_PATTERN.finditer(message) if match[1]), "file")
        updates = self._clear_feedback() | {self.errors[name]: gr.update(value=_render([message]), visible=True)}
        if name not in ("file", "horizon"):
            updates[self.option_section if name in OPTION_LABELS else self.column_section] = gr.update(open=True)
        return updates


def _get_tables(upload: str | None, example: str | None, future_upload: str | None) -> tuple[Table, Table | None]:
    """Return the table and the future table."""
    if not upload and example not in EXAMPLE_TABLES:
        raise ValueError("Upload a file, or pick an example.")
    table, future = (Path(upload), None) if upload else EXAMPLE_TABLES[str(example)]()
    return table, Path(future_upload) if future_upload else future


def _render(messages: Iterable[str], css_class: str = "failure") -> str:
    """Return escaped HTML paragraphs. Parameter names that are not words are replaced by their labels."""

    def replace_name(match: re.Match[str]) -> str:
        is_code = match[1] in LABELS and ("_" in match[1] or match[1] == "freq" or match[2])
        return f"“{LABELS[match[1]]}”{' ' * len(match[2])}" if is_code else match[0]

    texts = (html.escape(PARAMETER_PATTERN.sub(replace_name, message)) for message in messages)
    return "".join(f'<p class="message {css_class}">{text}</p>' for text in texts)
