# Parts of synthetic invoices. Nobody and nothing in them is real.
name: English
instruction: You read invoices and answer briefly. Copy numbers and dates exactly.
facts: Invoice {identifier} was issued on {date}. The total to pay is {sum} EUR.
questions:
  - What are the invoice number, the issue date and the total to pay?
  - Give the total to pay, the invoice number and the issue date.
  - State the issue date, the total to pay and the invoice number.
sentences:
  - The goods were delivered to the warehouse and checked on arrival.
  - Payment should be made by bank transfer within the agreed term.
  - The supplier keeps ownership of the goods until they are paid for.
  - Damaged parcels must be reported to the carrier in writing.
  - Packaging can be returned with the next delivery.
  - Prices include transport but not installation.
  - The buyer's accountant receives a copy of this document.
  - Spare parts are covered by the maker's warranty.
  - Late payment may delay further orders.
  - The order was confirmed by the purchasing department.
  - Please quote the reference in every letter.
  - Any dispute is first discussed between the two parties.
months: [January, February, March, April, May, June, July, August, September, October, November, December]
date: "{day} {month} {year}"
thousands: ","
decimal: "."
