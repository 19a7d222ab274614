"""Recognises the row in which a spreadsheet sums up a table."""

import re
from collections.abc import Collection

from chatflow.data.values import DataRow

_WORDS = (
    "total|totals|subtotal|grand total|overall total|total sum|sum|sum total|overall|average|averages|avg|mean|median"
    "|count|summe|gesamt|gesamtsumme|gesamtergebnis|insgesamt|ergebnis|zwischensumme|endsumme|mittelwert|durchschnitt"
    "|totaux|total général|sous-total|somme|moyenne|total general|totales|suma|suma total|promedio|media|total geral"
    "|soma|média|totale|totale complessivo|totale generale|somma|totaal|eindtotaal|som|gemiddelde|totalt|summa"
    "|totalsumma|medel|i alt|gennemsnit|gjennomsnitt|yhteensä|keskiarvo|razem|ogółem|suma końcowa|średnia|celkem"
    "|součet|průměr|összesen|végösszeg|átlag|toplam|genel toplam|ortalama|σύνολο|γενικό σύνολο|итого|итог|всего"
    "|общий итог|сумма|среднее|разом|усього|всього|сума|jumlah|rata-rata|tổng|tổng cộng|trung bình|รวม|कुल|योग|औसत"
    "|المجموع|الإجمالي|المتوسط|סך הכל|ממוצע|合计|总计|小计|总和|汇总|平均|平均值"
    "|合計|總計|総計|小計|總和|합계|총계|소계|평균"
)
_TOTAL = re.compile(rf"[\W_]*(?:{_WORDS.replace(' ', '[ _-]?')})(?:\s*\([^()]*\))?[\W_]*", re.IGNORECASE)
_LONGEST = 60  # characters, with any unit in brackets


def total_word(row: DataRow, fields: Collection[str]) -> str | None:
    """The word, such as "Total", that is all of a row's prompt, or of one of the template's `fields` in it."""
    prompt = row["prompt"]
    cells = [value for name, value in row.items() if name.strip().lower() in fields]
    cells.append(prompt[-1]["content"] if prompt and isinstance(prompt, list) else prompt or row.get("completion"))
    texts = (cell.strip() for cell in cells if isinstance(cell, str))
    return next((text for text in texts if len(text) <= _LONGEST and _TOTAL.fullmatch(text)), None)
