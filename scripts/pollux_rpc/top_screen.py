"""The live screen of rpc.py top."""

from __future__ import annotations

import argparse
import contextlib
import curses
import locale
import os
import time

from .client import Client, CommandError
from .samples import Sample
from .text import plain
from .top_tables import Table

HELP = "q quit  Tab table  1-4 alone  0 all  </> sort  r reverse  / filter  Space pause"
FIRST_INTERVAL_SECONDS = 0.25
ENTER_KEYS = ("\n", "\r", curses.KEY_ENTER)
ERASE_KEYS = ("\b", "\x7f", curses.KEY_BACKSPACE)
SORT_STEPS: dict[str | int, int] = {"<": -1, ">": 1, curses.KEY_LEFT: -1, curses.KEY_RIGHT: 1}


def share_out(wants: list[int], room: int) -> list[int]:
    """Lines for each table: those that want few leave more for the rest."""
    shares = [0] * len(wants)
    for done, index in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        shares[index] = min(wants[index], max(room, 0) // (len(wants) - done))
        room -= shares[index]
    return shares


class Screen:
    def __init__(self, client: Client, tables: dict[str, Table], args: argparse.Namespace) -> None:
        self.client, self.tables, self.delay = client, list(tables.values()), args.delay
        self.focus = tables[args.only or "disks"]
        self.is_alone = bool(args.only)
        self.filter: str = args.filter
        self.is_typing = self.is_paused = False
        self.scroll = self.page = 0
        self.trouble = ""
        self.sample = Sample.take(client)

    def refresh(self) -> None:
        """It outlasts a daemon that is restarted or replaced."""
        try:
            sample = Sample.take(self.client)
        except CommandError as error:
            self.client.close()
            self.trouble = plain(error)
            return
        for table in self.tables:
            table.update(self.sample, sample)
        self.sample, self.trouble = sample, ""

    def title(self) -> str:
        state = "paused" if self.is_paused else f"every {self.delay:g} s"
        return (
            self.trouble
            or f"Pollux at {plain(self.client.address)}  {time.strftime('%T')}  {state}"
        )

    def footer(self) -> str:
        if self.is_typing:
            return f"Filter: {plain(self.filter)}_"
        return f"[{plain(self.filter)}]  {HELP}" if self.filter else HELP

    def lines(self, height: int, room: int) -> list[tuple[str, int]]:
        tables = [self.focus] if self.is_alone else self.tables
        listed = [(table, table.sorted_rows(self.filter)) for table in tables]
        listed = [(table, rows) for table, rows in listed if rows or table is self.focus]
        shares = share_out([len(rows) for _, rows in listed], height - 2 * len(listed))
        lines = []
        for (table, rows), share in zip(listed, shares, strict=True):
            first = 0
            if table is self.focus:
                self.page = share
                first = self.scroll = max(min(self.scroll, len(rows) - share), 0)
            head, *body = table.screen_lines(rows[first : first + share], room)
            more = f"{first + 1}-{first + share} of {len(rows)}" if share < len(rows) else ""
            style = curses.A_REVERSE if table is self.focus else curses.A_BOLD
            lines += [
                (head.ljust(room), style),
                *((line, 0) for line in body),
                (more, curses.A_DIM),
            ]
        return lines

    def draw(self, window: curses.window) -> None:
        height, room = window.getmaxyx()
        lines = [(self.title(), curses.A_BOLD), *self.lines(height - 2, room - 1)][: height - 1]
        window.erase()
        for y, (line, style) in [*enumerate(lines), (height - 1, (self.footer(), curses.A_DIM))]:
            # The window may have shrunk since it was measured.
            with contextlib.suppress(curses.error):
                window.addnstr(y, 0, line, room - 1, style)
        window.refresh()

    def type_filter(self, key: str | int) -> None:
        if key in ENTER_KEYS:
            self.is_typing = False
        elif key == "\x1b":
            self.is_typing, self.filter = False, ""
        elif key in ERASE_KEYS:
            self.filter = self.filter[:-1]
        elif isinstance(key, str) and key.isprintable():
            self.filter += key

    def obey(self, key: str | int) -> None:
        scrolls: dict[str | int, int] = {
            curses.KEY_UP: -1,
            curses.KEY_DOWN: 1,
            curses.KEY_PPAGE: -self.page,
            curses.KEY_NPAGE: self.page,
        }
        self.scroll += scrolls.get(key, 0)
        self.focus.move_sort(SORT_STEPS.get(key, 0))
        self.focus.is_reversed ^= key == "r"
        self.is_paused ^= key == " "
        if key == "\t":
            following = (self.tables.index(self.focus) + 1) % len(self.tables)
            self.focus, self.scroll = self.tables[following], 0
        elif key in ("1", "2", "3", "4"):
            self.focus, self.is_alone, self.scroll = self.tables[int(key) - 1], True, 0
        elif key == "0":
            self.is_alone = False
        elif key == "/":
            self.is_typing, self.filter = True, ""

    def loop(self, window: curses.window) -> None:
        with contextlib.suppress(curses.error):
            curses.use_default_colors()
            curses.curs_set(0)
        due = time.monotonic() + min(self.delay, FIRST_INTERVAL_SECONDS)
        # A terminal that has hung up fails every read at once.
        while os.isatty(0):
            if time.monotonic() >= due:
                if not self.is_paused:
                    self.refresh()
                due = time.monotonic() + self.delay
            self.draw(window)
            window.timeout(max(int((due - time.monotonic()) * 1000), 0) + 1)
            try:
                key = window.get_wch()
            except curses.error:
                continue
            if self.is_typing:
                self.type_filter(key)
            elif key == "q":
                return
            else:
                self.obey(key)


def watch(client: Client, tables: dict[str, Table], args: argparse.Namespace) -> None:
    screen = Screen(client, tables, args)
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "")
    os.environ.setdefault("ESCDELAY", "50")
    try:
        curses.setupterm()
        curses.wrapper(screen.loop)
    except curses.error as error:
        raise CommandError(f"top cannot use this terminal ({error}); try --once.") from None
